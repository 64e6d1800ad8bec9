"""What reaches replay, and whose it is."""

import gymnasium as gym
import pytest
import torch
from helpers import TINY, TINY_TRANSFER, replay
from toys import Counter

import trl_unlearn

KEEP_ALL = {"dqn.buffer_size": 1000}


@pytest.mark.parametrize("terminates", [True, False])
def test_no_row_spans_a_reset_or_shares_the_environments_array(train, terminates):
    def counter():
        return Counter(terminates=terminates)

    keys = TINY_TRANSFER, KEEP_ALL, "seeds=[0,1]", "transfer.mode=rwt"
    run = train(*keys, env=counter, source=counter) / "seed_1"
    for role in ("target", "source"):
        rows = replay(run, role)
        assert rows["observation"][:, -1, 0].tolist() == [0, 1, 2, 3, 4] * 24
        assert torch.equal(rows["next_observation"], rows["observation"] + 1)
        last = rows["next_observation"][..., 0] == 5
        assert torch.equal(rows["terminated"], last & terminates)
        assert torch.equal(rows["truncated"], last & (not terminates))


def test_actions_start_where_the_space_does(train):
    run = train(TINY, KEEP_ALL, env=Counter(first_action=10))
    assert trl_unlearn.load(run).act([0.0]) in (10, 11, 12)
    assert set(replay(run)["action"].flatten().tolist()) == {0, 1, 2}


def test_each_record_carries_its_user_and_the_source_has_none(train):
    resets = {"target": [], "source": []}

    class Noting(gym.Wrapper):
        def __init__(self, role):
            super().__init__(Counter())
            self.role = role

        def reset(self, *, seed=None, options=None):
            resets[self.role].append((seed, options))
            return super().reset(seed=seed, options=options)

    run = train(
        TINY_TRANSFER,
        KEEP_ALL,
        "eval.every=0",
        "transfer.mode=rwt",
        env=lambda: Noting("target"),
        source=lambda: Noting("source"),
    )
    assert replay(run)["user"].flatten().tolist() == [step // 5 for step in range(120)]
    assert [options for _, options in resets["target"]] == [{"user_id": str(n)} for n in range(24)]
    assert (replay(run, "source")["user"] == -1).all()
    assert [options for _, options in resets["source"]] == [None] * 48
    assert len({seed for own in resets.values() for seed, _ in own}) == 24 + 48
