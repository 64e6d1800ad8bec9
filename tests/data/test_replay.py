import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.records import Transitions
from trl_unlearn.core.spaces import describe
from trl_unlearn.data.replay import Replay

GAMMA, COPIES = 0.5, 2
GOES_ON, TERMINATES, TRUNCATES = range(3)
step_outcomes = st.sampled_from([GOES_ON, GOES_ON, TERMINATES, TRUNCATES])


def records(outcomes):
    """One member's. An observation is the step and the copy, and a reward is the step."""
    steps = len(outcomes)
    seen = torch.cartesian_prod(torch.arange(steps), torch.arange(COPIES)).view(steps, COPIES, 2)
    ended = (outcomes != GOES_ON).long()
    return Transitions(
        observation=seen.float(),
        action=seen[..., 0],
        reward=seen[..., 0].float(),
        next_observation=seen + torch.tensor([1.0, 0]),
        terminated=outcomes == TERMINATES,
        truncated=outcomes == TRUNCATES,
        user=torch.zeros_like(ended),
        episode=ended.cumsum(0) - ended,
        batch_size=(steps, COPIES),
    ).unsqueeze(0)


@given(
    outcomes=st.lists(st.tuples(step_outcomes, step_outcomes), min_size=1, max_size=30),
    capacity=st.integers(1, 12),
    n_step=st.integers(1, 15),
    piece=st.integers(1, 20),
)
def test_samples_are_the_n_step_rows_of_the_newest_steps(outcomes, capacity, n_step, piece):
    seen, actions = describe(gym.spaces.Box(0, 99, (2,))), describe(gym.spaces.Discrete(30))
    replay = Replay(
        Codecs.from_description({"observations": seen, "actions": actions}),
        [np.random.default_rng(0)],
        torch.device("cpu"),
        capacity=capacity,
        copies=COPIES,
        gamma=GAMMA,
        n_step=n_step,
    )
    everything, steps = records(torch.tensor(outcomes)), len(outcomes)
    for start in range(0, steps, piece):
        replay.add(everything[:, start : start + piece])

    drawn = set()
    rows = zip(*(column[0].tolist() for column in replay.sample(500)), strict=True)
    for (first, copy), action, reward, discount, following in rows:
        first, copy, last = int(first), int(copy), int(first)
        while last + 1 < min(steps, first + n_step) and outcomes[last][copy] == GOES_ON:
            last += 1
        assert action == first
        assert following == [last + 1, copy]
        assert reward == pytest.approx(
            sum(GAMMA ** (t - first) * t for t in range(first, last + 1))
        )
        assert discount == (outcomes[last][copy] != TERMINATES) * GAMMA ** (last + 1 - first)
        drawn.add((first, copy))
    assert drawn == {(t, copy) for t in range(steps)[-capacity:] for copy in range(COPIES)}
