"""Off-policy estimates on logs whose true returns are known."""

import numpy as np
import pytest
from gymnasium import spaces

from trl_unlearn import UserError
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import ActionLogits
from trl_unlearn.core.log import IS_FIRST, Log
from trl_unlearn.estimation import behaviour, drift
from trl_unlearn.estimation.estimator import ReturnEstimator

NUMBER, TWO = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(behaviour, "MOST_CHECKS", 2)
    monkeypatch.setattr(drift, "STEPS", 1)


class Rule(ActionLogits):
    """Acts by a function of the first feature. If it samples, that is action 1's chance."""

    def __init__(self, rule):
        self.rule = rule

    def act(self, observations, step=0):
        return self.rule(observations[..., 0])

    def q_values(self, observations, step=0):
        chance = self.rule(observations[..., 0])
        return np.log(np.stack([1 - chance, chance], -1))

    def critic_values(self, observations):
        raise NotImplementedError


def always(action):
    return Rule(lambda seen: np.full(seen.shape, action))


def log_of(states, actions, rewards, ends=None, owners=None, **more):
    """Each is `[episodes, steps]`, with one more state. An episode stops at its first end."""
    ends = np.zeros(rewards.shape, bool) if ends is None else ends
    is_in, (episode, time) = ends.cumsum(1) - ends == 0, np.indices(rewards.shape)
    owners = episode if owners is None else owners[episode]
    states = states.reshape(*states.shape[:2], -1).astype(np.float32)
    steps = {
        "observation": states[:, :-1],
        "next_observation": states[:, 1:],
        "action": actions,
        "reward": rewards,
        "terminated": ends,
        "user": owners,
        IS_FIRST: time == 0,
    }
    steps = {name: column[is_in] for name, column in (steps | more).items()}
    return Log([*map(str, range(owners.max() + 1))], steps)


def estimated(log, policy, observations=NUMBER, actions=TWO, samples=False):
    return ReturnEstimator(log, Codecs.from_spaces(observations, actions)).estimate(policy, samples)


def covers(figures, truth, width):
    return figures["low"] < truth < figures["high"] < figures["low"] + width


def switch(steps, people=1500, mark_the_limit=False):
    """Action 1 costs 0.2 and turns state 1 on, which pays 1. The log takes it more in state 1."""
    rng = np.random.default_rng(0)
    states, actions = np.zeros((people, steps + 1), int), np.zeros((people, steps), int)
    for step in range(steps):
        actions[:, step] = rng.random(people) < 0.3 + 0.4 * states[:, step]
        states[:, step + 1] = rng.random(people) < 0.1 + 0.7 * actions[:, step]
    ends = np.broadcast_to((np.arange(steps) == steps - 1) & mark_the_limit, actions.shape)
    return log_of(states, actions, states[:, :-1] - 0.2 * actions, ends)


def test_all_three_find_the_return_of_a_policy_unlike_the_logs():
    found = estimated(switch(3), always(1), TWO)
    assert found["logged_return"] == pytest.approx(0.5, abs=0.1)
    assert all(covers(each, 2 * 0.8 - 3 * 0.2, 0.4) for each in found["estimators"].values())
    assert (found["overlap"], found["people"]) == (1, 1500)
    assert found["agreement"] == pytest.approx(0.39, abs=0.03)
    assert 100 < found["effective_people"] < 200


@pytest.mark.parametrize("mark_the_limit", [False, True])
def test_fitted_q_reaches_where_weights_cannot_and_stops_at_the_time_limit(mark_the_limit):
    found = estimated(switch(40, 300, mark_the_limit), always(1), TWO)
    assert covers(found, 39 * 0.8 - 40 * 0.2, 2)
    assert found["estimator"] == "fitted_q"
    assert "effective sample is" in found["estimators"]["doubly_robust"]["reason"]


def test_the_logs_own_policy_with_its_randomness_gets_the_logs_own_return():
    found = estimated(switch(10), Rule(lambda seen: 0.3 + 0.4 * seen), TWO, samples=True)
    assert found["effective_people"] > 1400
    assert all(covers(each, found["logged_return"], 0.6) for each in found["estimators"].values())


def test_intervals_are_over_people_and_cover():
    """Each person's 20 episodes share their luck, so one over episodes would seldom cover."""
    owners, hits = np.repeat(np.arange(60), 20), []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        actions = rng.integers(2, size=(1200, 1))
        rewards = actions + rng.normal(size=(60, 1))[owners]
        log = log_of(np.zeros((1200, 2)), actions, rewards, owners=owners)
        found = estimated(log, always(1))
        hits.append([covers(found, 1, 1), found["logged_low"] < 0.5 < found["logged_high"]])
    assert (np.sum(hits, 0) >= 10).all()


def test_an_action_that_the_log_never_takes_there_gets_no_number():
    states = np.random.default_rng(0).normal(size=(600, 2))
    states[:, 0] += 3 * np.sign(states[:, 0])
    actions = (states[:, :1] > 0).astype(int)
    found = estimated(log_of(states, actions, actions * 1.0), Rule(lambda seen: (seen < 0) * 1))
    assert (found["estimate"], found["low"], found["agreement"]) == (None, None, 0)
    assert "the log has nothing like 100%" in found["reason"]
    never = estimated(log_of(states, 0 * actions, actions * 1.0), always(1))
    assert never["estimate"] is None


def test_a_policy_that_creeps_out_of_the_log_gets_no_interval(monkeypatch):
    """The log is kept near 0 by its policy. Matches alone would hold any other policy there too."""
    rng, states, actions = np.random.default_rng(0), np.zeros((80, 61)), np.zeros((80, 60), int)
    states[:, 0] = rng.normal(0, 0.2, 80)
    for step in range(60):
        actions[:, step] = rng.random(80) < np.where(states[:, step] > 0, 0.3, 0.7)
        states[:, step + 1] = states[:, step] + 0.2 * actions[:, step] - 0.1
    log = log_of(states, actions, -abs(states[:, 1:]))
    found = estimated(log, always(1))
    assert (found["estimate"], found["overlap"] < 0.5) == (None, True)
    assert covers(estimated(log, Rule(lambda seen: (seen < 0) * 1)), -60 * 0.05 - 0.2, 3)
    monkeypatch.setattr(drift, "LEAST_MEMORY", 1.0)
    assert estimated(log, always(1))["overlap"] > 0.9


def test_episodes_that_would_outlast_the_log_get_no_number():
    actions = np.random.default_rng(0).integers(2, size=(300, 30))
    log = log_of(np.zeros((300, 31)), actions, np.ones((300, 30)), actions == 0)
    assert "outlast" in estimated(log, always(1))["reason"]
    assert estimated(log, always(0))["estimate"] == pytest.approx(1)


def test_episodes_that_are_cut_at_any_step_are_cut_alike_for_the_agent():
    rng = np.random.default_rng(0)
    actions, is_last = rng.integers(2, size=(900, 8)), rng.random((900, 8)) < 0.3
    log = log_of(np.zeros((900, 9)), actions, actions * 2.0, is_last)
    log.steps["terminated"][:] = False
    assert estimated(log, always(1))["estimate"] == pytest.approx(2 * len(log) / 900)


def test_logged_propensities_undo_what_the_features_do_not_show():
    rng = np.random.default_rng(0)
    is_well = rng.random((3000, 1)) < 0.5
    actions = (rng.random((3000, 1)) < np.where(is_well, 0.8, 0.2)).astype(int)
    chances = np.where(is_well == actions, 0.8, 0.2)
    plain = np.zeros((3000, 2)), actions, is_well * 1.0
    assert estimated(log_of(*plain), always(1))["estimate"] == pytest.approx(0.8, abs=0.03)
    found = estimated(log_of(*plain, propensity=chances), always(1))
    assert (found["estimator"], found["propensities"]) == ("doubly_robust", "logged")
    assert covers(found, 0.5, 0.15)


def test_a_price_is_estimated_alike_in_any_units_among_idle_features(monkeypatch):
    monkeypatch.setattr(behaviour, "MOST_CHECKS", 10)
    rng = np.random.default_rng(0)
    states, prices = rng.normal(size=(3000, 2, 20)), rng.normal(size=(3000, 1, 1))
    rewards = 1 - (prices[..., 0] - states[:, :1, 0] / 2) ** 2 + rng.normal(0, 0.2, (3000, 1))
    spaces_ = spaces.Box(-np.inf, np.inf, (20,)), NUMBER
    found = estimated(log_of(states, prices, rewards), Rule(lambda x: x[..., None] / 2), *spaces_)
    assert covers(found, 1, 1)
    assert found["estimate"] == pytest.approx(1, abs=0.2)
    scaled = log_of(states * 64, prices * 1024, rewards * 8)
    again = estimated(scaled, Rule(lambda x: x[..., None] * 8), *spaces_)
    assert again["estimate"] == pytest.approx(8 * found["estimate"], rel=1e-3)


def test_what_is_past_a_limit_is_refused_at_once():
    log = log_of(np.zeros((1, 10_002)), *np.zeros((2, 1, 10_001), int))
    with pytest.raises(UserError, match="up to 10,000 steps"):
        estimated(log, always(0))
    with pytest.raises(UserError, match="up to 2,048 features"):
        estimated(log, always(0), spaces.Discrete(3000))


def counting(reward, shows_the_count):
    """Coin flips, whose rewards depend on how many came up before."""
    rng = np.random.default_rng(0)
    actions = (rng.random((400, 10)) < 0.4).astype(int)
    counts = np.pad(actions.cumsum(1), ((0, 0), (1, 0)))
    rewards = reward(actions, counts[:, :-1]) + rng.normal(0, 0.3, actions.shape)
    return estimated(log_of(counts * shows_the_count, actions, rewards), always(1))


def test_a_count_that_the_agent_drives_past_the_logs_gets_no_false_interval():
    found = counting(lambda action, count: action + 0.3 * count, True)
    assert found["estimate"] == pytest.approx(23.5, abs=1)
    assert found["low"] is None or covers(found, 23.5, 15)


def test_fatigue_that_no_feature_shows_widens_the_interval():
    assert covers(counting(lambda action, count: action * (2 - 0.4 * count), False), 2, 25)
    assert covers(counting(lambda action, count: action * 2, False), 20, 1.5)


def test_a_policy_that_never_departs_gets_the_logs_return_and_equal_returns_no_interval():
    ends = np.random.default_rng(0).random((200, 60)) < 0.3
    log = log_of(np.zeros((200, 61)), np.zeros((200, 60), int), np.ones((200, 60)), ends)
    found = estimated(log, always(0))
    assert found["estimate"] == pytest.approx(found["logged_return"], rel=0.01)
    log.steps["reward"][:] = 0
    assert estimated(log, always(0))["reason"] == "every logged episode has the same return"
