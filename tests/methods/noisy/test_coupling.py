"""After a deletion, a noisy learner is distributed as one that the person never came to."""

import functools
import itertools
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from helpers import slow
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from trl_unlearn.core import seeding
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.people import Visit
from trl_unlearn.core.spaces import describe
from trl_unlearn.noisy_counts.codes import StateCodes
from trl_unlearn.noisy_counts.counting import TransitionCounter
from trl_unlearn.noisy_counts.episodes import Episodes, Player
from trl_unlearn.noisy_counts.sums import NoisySums
from trl_unlearn.noisy_counts.ucb import NoisyUcb, UcbSettings
from trl_unlearn.ops import coupling

RUNS, EPISODES, SIGMA, LEVEL = 1500, 8, 1.0, 1e-3


class Bandit:
    """Either arm pays the extreme user 1, which draws later users to the arm that they pulled."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed, options):
        self.user = options["user_id"]
        return 0, {}

    def step(self, action):
        return 0, 1.0 if self.user == "extreme" else 0.2 * action, True, False, {}


CODECS = Codecs.from_description(
    {"observations": describe(Bandit.observation_space), "actions": describe(Bandit.action_space)}
)
COUNTER = TransitionCounter(StateCodes(CODECS.observations), 2, 1, False, 1.0, 2**0.5)
PLAYER = Player(Bandit, CODECS)
NOISE = np.random.default_rng(0)


def learner(is_tree, places, present):
    """The extreme user has these places."""
    visits = [Visit(at, "extreme" if at in places else "usual", 0) for at in range(EPISODES)]
    coming = [None if at in places and not present else each for at, each in enumerate(visits)]
    tuning = UcbSettings(1, is_tree, SIGMA, 0, sampling_bonus=0.1, noise_bonus=0.1, exploration=0)
    episodes = Episodes.empty(EPISODES, 1, CODECS.observations)
    with mock.patch.object(seeding, "secret_generator", return_value=NOISE):
        return NoisyUcb(0, tuning, COUNTER, episodes, PLAYER, lambda: iter(coming), None)


def finish(agent):
    while agent.played < EPISODES:
        agent.play_some(EPISODES)
    return agent


def statistics(agent):
    """Each node's extent along an episode on either arm, alone and with the next action."""
    along = np.array(agent.sums.nodes)[:, 0, :, 0, 1:].sum(-1)
    pulled = agent.episodes.actions[:, 0]
    return [*along.ravel(), *(along[:-1] * (2 * pulled[1:, None] - 1)).ravel(), pulled.sum()]


@functools.cache
def runs(is_tree, places, present):
    NOISE.bit_generator.state = np.random.default_rng([is_tree, present]).bit_generator.state
    return [finish(learner(is_tree, places, present)) for _ in range(RUNS)]


def after_deletion(is_tree, places, requests):
    """The p-value of the difference from fresh runs, the share replayed, and its bound."""
    fresh = [statistics(each) for each in runs(is_tree, places, False)]
    trained, ours, replayed = runs(is_tree, places, True), [], 0
    NOISE.bit_generator.state = np.random.default_rng(7).bit_generator.state
    for before in trained:
        agent = learner(is_tree, places, present=False)
        agent.load_state(before.state())
        replayed += agent.delete(requests[0], NOISE) > 0
        for request in requests[1:]:
            finish(agent).delete(request, NOISE)
        ours.append(statistics(finish(agent)))
    p_values = stats.ks_2samp(ours, fresh, method="asymp").pvalue
    return p_values.min() * len(p_values), replayed / RUNS, before.replay_bound(requests[0])


@pytest.mark.parametrize(
    ("is_tree", "places", "requests"),
    [(True, (0,), [[0]]), slow(False, (0, 2), [[0, 2]]), slow(False, (0, 2), [[2], [0]])],
)
def test_a_deletion_cannot_be_told_from_a_fresh_run(is_tree, places, requests):
    p_value, replayed, bound = after_deletion(is_tree, places, requests)
    assert p_value > LEVEL
    assert stats.binomtest(round(replayed * RUNS), RUNS, bound, "greater").pvalue > LEVEL
    assert replayed > bound / 2


def test_the_extreme_user_changes_what_later_users_are_offered():
    samples = [[statistics(each)[-1] for each in runs(True, (0,), came)] for came in (True, False)]
    assert stats.ks_2samp(*samples).pvalue < 1e-6


def subtract(sums, leaves, erase, _coins):
    (leaf,) = leaves
    before = sums._count_leaf(leaf)
    erase()
    for node in coupling.path(leaf, len(sums.nodes), True):
        sums.nodes[node - 1] += sums._count_leaf(leaf) - before


def redraw(_noisy, _old, new):
    return new + NOISE.normal(0, SIGMA, new.shape)


WRONG = {
    "keeping the sum": (coupling, "keep_probability", lambda *_: 1.0),
    "subtracting the episode": (NoisySums, "delete", subtract),
    "redrawing in place of reflecting": (coupling, "reflect", redraw),
}


@pytest.mark.parametrize("variant", WRONG)
def test_the_same_test_rejects(variant):
    with mock.patch.object(*WRONG[variant]):
        assert after_deletion(True, (0,), [[0]])[0] < LEVEL**2


@given(st.integers(1, 200), st.booleans())
def test_paths_and_prefixes_agree_with_what_each_node_holds(released, is_tree):
    held = {at: range(coupling.start(at, is_tree) + 1, at + 1) for at in range(1, released + 1)}
    for leaf in held:
        path = coupling.path(leaf, released, is_tree)
        assert path == [node for node, leaves in held.items() if leaf in leaves]
        assert len(path) <= (released.bit_length() if is_tree else 1)

    sums = NoisySums(lambda leaf: np.array([float(leaf)]), 0.0, is_tree, np.random.default_rng(0))
    for _ in held:
        sums.release()
    for leaves in itertools.chain(held, reversed(held)):
        assert sums.prefix(leaves)[0] == leaves * (leaves + 1) / 2


def test_the_noise_and_the_replay_bound_on_paper():
    sigma = coupling.noise_scale(2, 4, 0.1)
    assert 2 * stats.norm.cdf(2 * 4**0.5 / (2 * sigma)) - 1 == pytest.approx(0.1)
    assert coupling.replay_bound([3], coupling.noise_scale(3, 1, 0.1)) == pytest.approx(0.1)
    bound = coupling.replay_bound([1] * 15, coupling.noise_scale(1, 15, 0.1))
    assert bound == pytest.approx(0.33, abs=0.01)
