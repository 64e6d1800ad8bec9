"""Units do not matter to the gate, the imitators, the density ratios, the planners or `noisy`."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TINY, job_state, replay, stop_at, summary
from scipy import stats

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.agents.density_ratio import estimators
from trl_unlearn.agents.density_ratio.classifiers import Classifiers
from trl_unlearn.agents.mentor import distances
from trl_unlearn.agents.mentor.gate import Gate
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import RunError
from trl_unlearn.core.log import Log
from trl_unlearn.core.records import Batch
from trl_unlearn.data.slices import SlicedRows, whole
from trl_unlearn.envs.track import Track

TINY_UNIT, TIMESTAMP = 2.0**-40, 1.7e9
NO_CATEGORIES = np.zeros(2, bool)
# Each is a scale and an offset.
UNITS = [(TINY_UNIT, 0), (1e6, 0), (1, TIMESTAMP), (1e-3, 1e5)]


class Rescaled(gym.Wrapper):
    """A task in other units: its rewards times `reward`, and its observations mapped linearly."""

    def __init__(self, env, reward=1.0, scale=1.0, offset=0.0):
        super().__init__(env)
        self.factor, self.scale, self.offset = reward, np.array(scale), np.array(offset)
        if isinstance(box := env.observation_space, gym.spaces.Box):
            self.observation_space = gym.spaces.Box(
                *map(self.shown, (box.low, box.high)), None, float
            )

    def shown(self, seen):
        is_box = isinstance(self.env.observation_space, gym.spaces.Box)
        return np.asarray(seen, float) * self.scale + self.offset if is_box else seen

    def reset(self, **kwargs):
        seen, info = self.env.reset(**kwargs)
        return self.shown(seen), info

    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        return self.shown(seen), reward * self.factor, *rest

    def mentor(self, seen):
        return self.env.unwrapped.mentor(((seen - self.offset) / self.scale).astype(np.float32))


class Sign(gym.Env):
    """Pays for the sign of its first input, which is -9999 in a share `lost` of the steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, lost=0.0):
        self.lost = lost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        if self.np_random.random() < self.lost:
            self.seen[0] = -9999
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.mentor(self.seen)), True, False, {}

    def mentor(self, seen):
        return int(seen[0] > 0)


def accuracy(run, env):
    agent, states = trl_unlearn.load(run), np.random.default_rng(0).uniform(-1, 1, (200, 2))
    return np.mean([agent.act(env.shown(each), guess=True) == (each[0] > 0) for each in states])


def gate_on(rows, distance="scaled"):
    fit = distances.scaled(NO_CATEGORIES, True)
    if distance == "learned":
        spread = np.where(np.ptp(rows, 0) > 0, np.ptp(rows, 0), 1)
        fit = distances.learned(lambda: np.array([[[1.0, 1], [2, 1]]]) / spread, True)
    return Gate(rows, np.zeros(len(rows), int), fit([rows])[0], 0.2)


@pytest.mark.parametrize("distance", ["scaled", "learned"])
@pytest.mark.parametrize(("scale", "offset"), UNITS)
@pytest.mark.parametrize(("count", "is_constant"), [(1, False), (40, False), (40, True)])
def test_the_gate_allows_the_same_states_in_any_units(distance, scale, offset, count, is_constant):
    rng = np.random.default_rng(0)
    known, asked = rng.normal(size=(count, 2)), rng.normal(size=(300, 2))
    if is_constant:
        known[:, 1] = asked[::2, 1] = 0.3
    asked[0] = known[0]

    def allowed(scale, offset):
        gate = gate_on(known * [1, scale] + [0, offset], distance)
        return [gate.allows(each, 0) for each in asked * [1, scale] + [0, offset]]

    assert allowed(scale, offset) == (usual := allowed(1, 0))
    assert 0 < sum(usual) < 290


@pytest.mark.parametrize("placeholders", [[-9999], [999999], [-9999, 999999], [-9999] * 50])
@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 30])
def test_placeholders_among_the_answers_bring_no_state_near(placeholders, count):
    column = np.r_[np.linspace(60, 100, count), placeholders]
    gate = gate_on(np.column_stack([column, np.zeros(len(column))]))
    assert gate.allows(np.array([60.0, 0]), 0)
    assert not gate.allows(np.array([50.0, 0]), 0)
    assert gate.allows(np.array([59.0, 0]), 0) or count < 8


@pytest.mark.parametrize("unit", [TINY_UNIT, 1, 2.0**30])
def test_a_plain_radius_is_in_the_users_units_and_never_joins_categories(unit):
    (metric,) = distances.plain(np.array(1.0), np.array([False, True]), True)([None])
    gate = Gate(np.zeros((1, 2)), np.zeros(1, int), metric, 3 * unit)
    asked = np.array([[3 * unit, 0], [3.001 * unit, 0], [0, 1]])
    assert [gate.allows(each, 0) for each in asked] == [True, False, False]


@pytest.mark.parametrize(
    "config",
    [
        ["ask_for_help_track"],
        ["ask_for_help_track", "gate.distance=learned"],
        ["ask_for_help_paper", "mentor.checks=20", "env.kwargs.bend=0.1"],
        [TINY, "mentor.id=env", "gate.radius=0.5"],
        [TINY, "mentor.id=env", "gate.radius=0.5", "method=sharded", "unlearning.shards=2"],
    ],
)
def test_a_mentor_is_asked_the_same_questions_in_any_power_of_two(train, config):
    def outcome(**units):
        def make(**kwargs):
            return Rescaled(gym.wrappers.TimeLimit(Track(**kwargs), 60), **units)

        run = train(*config, "steps=160", "eval.every=0", env=make)
        agent, env = trl_unlearn.load(run), make()
        states = [
            env.shown([x, y]) for x in np.arange(0, 1, 0.1) for y in np.arange(0.3, 0.7, 0.02)
        ]
        return summary(run)["metrics"]["mentor/queries"], list(map(agent.act_or_ask, states))

    queries, actions = outcome()
    assert (queries, actions) == outcome(reward=2.0**20, scale=[2.0**12, TINY_UNIT])
    assert "ask" in actions
    assert len(set(actions)) > 1


def test_an_imitator_scales_its_inputs_beside_an_action_mask(train):
    class Masked(Sign):
        def action_masks(self):
            return np.ones(2, bool)

    run = train({"method": "mentored", "steps": 200, "imitation.updates": 8}, env=Masked)
    agent = trl_unlearn.load(run)
    assert [agent.act([x, 0], guess=True, action_mask=[1, 1]) for x in (-0.8, 0.8)] == [0, 1]


def test_the_papers_radius_needs_real_bounds(train):
    def make():
        return Rescaled(Track(dims=2), scale=3e38)

    with pytest.raises(UserError, match="needs a finite box"):
        train({"method": "hedge"}, env=make)


@pytest.mark.parametrize(
    "config",
    [
        {"method": "mentored", "steps": 400, "imitation.updates": 8},
        {"method": "kernel", "steps": 400, "planner": {"horizon": 1, "every": 100}},
        {
            "method": "noisy",
            "steps": 1500,
            "planner": {"horizon": 1, "exploration": 0.5},
            "unlearning": {"rho": None, "leaf": 500},
            "encoder": {"codes": 32, "episodes": 500},
        },
    ],
    ids=lambda config: config["method"],
)
@pytest.mark.parametrize(
    ("lost", "units"),
    [(0.03, {"reward": 1e6}), (0, {"reward": 1e-4, "scale": 60, "offset": TIMESTAMP})],
)
def test_an_agent_learns_past_placeholders_and_timestamps(train, config, lost, units):
    def make():
        return Rescaled(Sign(lost), **units)

    assert accuracy(train(config, "eval.every=0", env=make), make()) > 0.9


@pytest.mark.parametrize("config", ["rwt_tabular_grid", "rwt_kernel_grid"])
@pytest.mark.parametrize("factor", [2.0**-13, 2.0**20])
def test_a_planners_bonus_follows_the_rewards(train, config, factor):
    def run(reward):
        wrappers = [{"test_units_agents:Rescaled": {"reward": reward}}]
        small = {"steps": 128, "planner.every": 32, "env.kwargs.size": 3, "transfer.ratio": 2}
        return train(config, small, {"env.wrappers": wrappers, "eval.every": 0})

    usual, scaled = run(1), run(factor)
    assert torch.equal(replay(usual)["action"], replay(scaled)["action"])
    ours, theirs = (trl_unlearn.load(each).q_values([0, 1, 2, 0]) for each in (usual, scaled))
    assert theirs == pytest.approx(ours * factor)


def test_a_kernel_planner_acts_alike_in_any_power_of_two(train):
    class Rounded(Sign):
        def reset(self, **kwargs):
            return np.round(4 * super().reset(**kwargs)[0]), {}

    def actions(**units):
        config = {"method": "kernel", "steps": 200, "planner.horizon": 1, "kernel.landmarks": 3}
        run = train(config, "eval.every=0", env=lambda: Rescaled(Rounded(), **units))
        return replay(run)["action"], trl_unlearn.load(run).q_values([0, 0])

    usual, q_values = actions()
    scaled, small_q_values = actions(reward=2.0**-13, scale=[2.0**-41, 2.0**21])
    assert torch.equal(usual, scaled)
    assert small_q_values * 2**13 == pytest.approx(q_values)


def drifting(rows, drift, scale=1.0, offset=0.0, lost=0.0, second=0.0):
    """Return steps that move the first input at random, and each step's move before any units."""
    rng = np.random.default_rng(rows)
    seen, move = rng.normal(size=rows), rng.normal(drift, 1, rows)
    ends = np.stack([[seen, np.full(rows, second)], [seen + 0.1 * move, np.full(rows, second)]])
    ends[:, 0] = np.where(rng.random((2, rows)) < lost, -9999, ends[:, 0])
    before, after = ends.swapaxes(1, 2) * scale + offset
    zeros, flags = np.zeros(rows, int), np.zeros(rows, bool)
    steps = {"observation": before, "next_observation": after, "reward": zeros.astype(np.float32)}
    steps |= {"action": zeros, "user": zeros, "episode": np.arange(rows)}
    log = Log([], steps | {"terminated": flags, "truncated": flags})
    return SlicedRows(log, [whole(log)], [rng], torch.device("cpu"), gamma=1, n_step=1), move


WIDE = Codecs.from_spaces(gym.spaces.Box(-np.inf, np.inf, (2,), float), gym.spaces.Discrete(1))


def estimated(method, **units):
    (target, _), (source, move) = drifting(1000, 0.7, **units), drifting(3000, 0, **units)
    ratio = estimators.Refitted(estimators.Kernel(WIDE.observations, 1), 1)
    if method == "classifier":
        ratio = Classifiers(WIDE, [0], torch.device("cpu"), updates=0.15, prior=1)
    ratio.learn(target, source, 0, 1000)
    truth = stats.norm.pdf(move, 0.7) / stats.norm.pdf(move)
    return ratio(Batch.of_members([source.held(0)]))[0].numpy(), truth


@pytest.mark.parametrize("method", ["kernel", "classifier"])
@pytest.mark.parametrize("units", [{"scale": 1e3, "offset": 1e3 * TIMESTAMP}, {"lost": 0.02}])
def test_a_density_ratio_is_found_past_offsets_and_placeholders(method, units):
    found, truth = estimated(method, **units)
    assert np.abs(found - truth).mean() < 0.5 * np.abs(1 - truth).mean()


@pytest.mark.parametrize("method", ["kernel", "classifier"])
def test_a_density_ratio_is_the_same_in_any_power_of_two(method):
    assert (estimated(method)[0] == estimated(method, scale=TINY_UNIT)[0]).all()


@pytest.mark.parametrize(("scale", "offset"), UNITS)
@pytest.mark.parametrize("lost", [0, 0.02])
def test_the_overlap_is_the_same_in_any_units(scale, offset, lost):
    def overlap(drift, second):
        target, _ = drifting(300, drift, scale, offset, lost, second)
        source, _ = drifting(2000, 0, scale, offset, lost)
        return estimators.overlap_in(WIDE.observations)(target.held(0), source.held(0))

    assert overlap(0, 0) > 0.9
    assert overlap(8, 0) < 0.2
    assert overlap(0, 1) < 0.2


NOISELESS = {"unlearning": {"rho": None, "leaf": 64}, "planner.horizon": 6, "steps": 1920}


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        (["exact_riverswim", "env.kwargs.states=3"], 1),
        (["exact_hills", "encoder.codes=8", "encoder.episodes=64"], [TINY_UNIT, 2.0**20]),
    ],
)
@pytest.mark.parametrize("factor", [2.0**-13, 2.0**20])
def test_noisy_plays_alike_in_any_power_of_two(train, config, scale, factor):
    def run(**units):
        wrappers = [{"test_units_agents:Rescaled": units}]
        return train(*config, NOISELESS, {"env.wrappers": wrappers, "eval.every": 0})

    runs = run(), run(reward=factor, scale=scale)
    usual, scaled = (job_state(each)["episodes"]["actions"] for each in runs)
    assert torch.equal(usual, scaled)
    state = np.array([0.5, 0.5]) if scale != 1 else 0
    ours, theirs = map(trl_unlearn.load, runs)
    assert theirs.q_values(state * np.array(scale)) == pytest.approx(ours.q_values(state) * factor)


class Tips(gym.Env):
    """Pays `usual`, but `rare` to user 70."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, usual, rare, reward_range=None):
        self.usual, self.rare, self.reward_range = usual, rare, reward_range

    def reset(self, *, seed=None, options=None):
        self.pays = self.rare if (options or {}).get("user_id") == "70" else self.usual
        return 0, {}

    def step(self, action):
        return 0, self.pays, True, False, {}


def tips(**kwargs):
    env = {"id": "test_units_agents:Tips", "kwargs": kwargs}
    return {"method": "noisy", "steps": 128, "planner.horizon": 1, "eval.every": 0, "env": env}


def test_noisys_bound_is_declared_or_from_no_ones_play_and_stays_as_it_began(train, monkeypatch):
    assert job_state(train(tips(usual=3, rare=50, reward_range=[-60, 50])))["reward_bound"] == 60
    run = train(tips(usual=3, rare=5), "checkpoint.every=64", "log.every=8", callback=stop_at(64))
    monkeypatch.setattr(Tips, "step", lambda self, action: (0, 4, True, False, {}))
    assert job_state(trl_unlearn.resume(run))["reward_bound"] == 3


def test_noisy_never_clips_much_unless_the_user_chose_the_bound(train):
    with pytest.raises(UserError, match=r"paid nothing.*set planner.reward_bound"):
        train(tips(usual=0, rare=1))
    with pytest.raises(RunError, match=r"size 50.*for 3.*planner.reward_bound"):
        train(tips(usual=3, rare=50))
    assert summary(train(tips(usual=3, rare=50), "planner.reward_bound=3"))["finished"]
