"""The density ratio: what it does to a backup, how it is estimated, and when it cannot help."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys  # noqa: F401  It registers ToyGamble-v0.
from helpers import LEARNS, curves, summary
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.agents.density_ratio import estimators
from trl_unlearn.agents.density_ratio.classifiers import Classifiers
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.log import Log
from trl_unlearn.core.records import Batch, Steps
from trl_unlearn.core.spaces import describe
from trl_unlearn.data.slices import SlicedRows, whole
from trl_unlearn.envs.models import known_dynamics
from trl_unlearn.ops.planning import Mdp
from trl_unlearn.ops.ratios import effective_share
from trl_unlearn.ops.ridge import tally

STATES, ACTIONS, GAMMA = 4, 2, 0.9
# The source is lucky, so it says to gamble. The correction is held at 0, and cannot say otherwise.
GAMBLE = {"env.id": "ToyGamble-v0", "gamma": 1, "steps": 400}
GAMBLE |= {"transfer.mode": "rwt", "transfer.source.kwargs.chance": 0.8}
NO_CORRECTION = {"transfer.correction.lr": 1e-9, "dqn.loss": "mse", "lr": 3e-3, "batch_size": 128}


def codecs_of(space):
    actions = describe(gym.spaces.Discrete(ACTIONS))
    return Codecs.from_description({"observations": describe(space), "actions": actions})


def random_model(rng):
    chances = sparse.csr_array(rng.dirichlet(np.ones(STATES), ACTIONS * STATES))
    start, ends = np.ones(STATES) / STATES, np.zeros(STATES, bool)
    return Mdp(chances, rng.normal(size=(ACTIONS, STATES)), start, ends)


@pytest.mark.parametrize("seed", range(5))
def test_the_aligned_backup_differs_from_the_targets_by_the_reward_alone(seed):
    rng = np.random.default_rng(seed)
    target, source, value = random_model(rng), random_model(rng), rng.normal(size=STATES)
    # Every outcome once, weighted by its chance in the source: an endless sample.
    action, state, reached = np.indices((ACTIONS, STATES, STATES)).reshape(3, -1)
    reward, discount = source.rewards[action, state], np.full(len(state), GAMMA)
    steps = Steps(state[:, None], action, reward, discount, reached[:, None])

    def gap(ratio):
        weight = source.chance(state, action, reached) * ratio
        rows = tally(state, action, reward, discount, reached, weight, STATES)
        backup = (rows.target_sums(value) / rows.weight).reshape(ACTIONS, STATES)
        return backup - target.backup(GAMMA * value)

    codec = codecs_of(gym.spaces.Discrete(STATES)).observations
    difference = pytest.approx(source.rewards - target.rewards, abs=1e-12)
    assert gap(estimators.Known(target, source, codec).ratio({}, steps)) == difference
    assert gap(1.0) != difference
    assert gap(estimators.Known(source, target, codec).ratio({}, steps)) != difference


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("trl_unlearn/RandomRewardGrid-v0", {"size": 2, "dims": 2, "horizon": 2, "slip": 0.5}),
        ("FrozenLake-v1", {"success_rate": 0.6}),
    ],
)
def test_known_dynamics_are_those_that_the_task_plays(name, kwargs):
    env, rng, rows = gym.make(name, **kwargs), np.random.default_rng(0), []
    codec, ended = codecs_of(env.observation_space).observations, True
    for step in range(4000):
        if ended:
            seen, _ = env.reset(seed=step)
        reached, _, ended, _, _ = env.step(action := int(rng.integers(4)))
        left, entered = (codec.state_numbers(codec.encode(each)) for each in (seen, reached))
        rows.append((left, action, entered))
        seen = reached
    outcomes, counts = np.unique(rows, axis=0, return_counts=True)
    visits = (np.array(rows)[None, :, :2] == outcomes[:, None, :2]).all(-1).sum(1)
    chances = known_dynamics(env).chance(*outcomes.T)
    assert (chances > 0).all()
    assert (np.abs(counts / visits - chances) < 2 / np.sqrt(visits)).all()


def drifting(rng, rows, drift, centre):
    """The two sides are in different places too, which a ratio of dynamics has to leave out."""
    seen, action = rng.normal(centre, 1, (rows, 1)), rng.integers(ACTIONS, size=rows)
    reached = seen + 0.1 * rng.normal(drift * action[:, None], 1)
    steps = {"observation": seen, "next_observation": reached, "reward": np.zeros(rows)}
    steps = {name: column.astype(np.float32) for name, column in steps.items()}
    flags = dict.fromkeys(("terminated", "truncated"), np.zeros(rows, bool))
    log = Log([], steps | flags | {"action": action, "user": action, "episode": np.arange(rows)})
    return SlicedRows(log, [whole(log)], [rng], torch.device("cpu"), gamma=1, n_step=1)


@pytest.mark.parametrize("method", ["kernel", "classifier"])
def test_an_estimate_on_continuous_states(method):
    rng, codecs = np.random.default_rng(0), codecs_of(gym.spaces.Box(-9, 9, (1,)))
    target, source = drifting(rng, 3000, 0.7, 0.5), drifting(rng, 8000, 0, 0)
    ratio = estimators.Refitted(estimators.Kernel(codecs.observations, 1), 1)
    if method == "classifier":
        ratio = Classifiers(codecs, [0], torch.device("cpu"), updates=0.1, prior=1)
    ratio.learn(target, source, 0, 3000)

    steps = source.held(0)
    move = (steps.next_observation - steps.observation)[:, 0] / 0.1
    truth = stats.norm.pdf(move, 0.7 * steps.action) / stats.norm.pdf(move)
    error = np.abs(ratio(Batch.of_members([steps]))[0].numpy() - truth).mean()
    assert error < 0.5 * np.abs(1 - truth).mean()


def pushed(rows, gain, centre, push, scale=1.0, offset=0.0):
    """Steps whose move is `gain` times the action's first entry, plus noise. The second is idle."""
    rng = np.random.default_rng(rows)
    seen, action = rng.normal(size=(rows, 1)), rng.normal(centre, 1, (rows, 1))
    noise = rng.normal(size=(rows, 1))
    steps = {
        "observation": seen,
        "action": np.hstack([action, np.ones_like(action)]) * scale + offset,
        "next_observation": seen + 0.1 * ((push + gain) * action + noise),
        "reward": np.zeros(rows),
    }
    steps = {name: column.astype(np.float32) for name, column in steps.items()}
    steps |= dict.fromkeys(("terminated", "truncated"), np.zeros(rows, bool))
    log = Log([], steps | {"user": np.zeros(rows, int), "episode": np.arange(rows)})
    held = SlicedRows(log, [whole(log)], [rng], torch.device("cpu"), gamma=1, n_step=1)
    return held, action[:, 0], noise[:, 0]


def on_continuous_actions(method, gain, push, **units):
    """Return the estimate and the truth. The two sides' policies differ, which must not count."""
    box = gym.spaces.Box(-np.inf, np.inf, (2,))
    codecs = Codecs.from_spaces(gym.spaces.Box(-9, 9, (1,)), box)
    target, _, _ = pushed(2000, gain, 0.5, push, **units)
    source, action, noise = pushed(6000, 0, 0, push, **units)
    ratio = estimators.Refitted(estimators.Kernel(codecs.observations, 1), 1)
    if method == "classifier":
        ratio = Classifiers(codecs, [0], torch.device("cpu"), updates=0.15, prior=1)
    ratio.learn(target, source, 0, 2000)
    truth = stats.norm.pdf(noise, gain * action) / stats.norm.pdf(noise)
    return ratio(Batch.of_members([source.held(0)]))[0].numpy(), truth


@pytest.mark.parametrize("method", ["kernel", "classifier"])
def test_an_estimate_on_continuous_actions_in_any_units(method):
    # The action moves the state twenty times as far as the noise does.
    found, truth = on_continuous_actions(method, 0.7, 20)
    spread = np.abs(1 - truth).mean()
    assert np.abs(found - truth).mean() < 0.5 * spread
    assert (found == on_continuous_actions(method, 0.7, 20, scale=2.0**-30)[0]).all()
    shifted, _ = on_continuous_actions(method, 0.7, 20, scale=70, offset=1e4)
    assert np.abs(shifted - truth).mean() < 0.5 * spread
    assert np.abs(on_continuous_actions(method, 0, 20)[0] - 1).mean() < 0.5 * spread


def test_the_overlap_counts_actions_that_the_source_never_took():
    overlap = estimators.overlap_in(codecs_of(gym.spaces.Box(-9, 9, (1,))).observations)
    source = pushed(2000, 0, 0, 0)[0].held(0)
    assert overlap(pushed(300, 0, 0, 0)[0].held(0), source) > 0.9
    assert overlap(pushed(300, 0, 8, 0)[0].held(0), source) < 0.2


def test_counts_on_paper():
    def steps(*reached):
        zeros = np.zeros(len(reached), int)
        return Steps(zeros[:, None], zeros, zeros, zeros, np.array(reached)[:, None])

    counts = estimators.Counts(prior=1)
    fitted = counts.fit(steps(1, 1, 1), steps(1, 2, 2, 2))
    assert counts.ratio(fitted, steps(1, 2)) == pytest.approx([(3 / 0.25 + 1) / 4, 1 / 4])
    elsewhere = steps(1)._replace(action=np.ones(1, int))
    assert counts.ratio(fitted, elsewhere) == pytest.approx([1])


@given(st.integers(1, 20), st.integers(0, 20), st.floats(0.01, 100))
def test_the_effective_share_counts_the_rows_that_have_weight(some, none, weight):
    weights = np.array([weight] * some + [0] * none)
    assert effective_share(weights) == pytest.approx(some / (some + none))


@pytest.mark.parametrize("method", ["one", "known", "counts", "kernel", "classifier"])
def test_a_ratio_gives_the_base_the_targets_odds(train, method):
    how = {"transfer.density_ratio": {"method": method, "updates": 3}}
    run = train(LEARNS, GAMBLE, NO_CORRECTION, how)
    gamble = 0.8 if method == "one" else 0.2
    assert trl_unlearn.load(run).q_values(0) == pytest.approx([0.5, gamble], abs=0.15)
    if method == "known":
        # A quarter of the rows are gambles, of which 0.8 weigh 1/4 and 0.2 weigh 4.
        expected = 1 / (0.75 + 0.25 * (0.8 / 16 + 0.2 * 16))
        found = curves(run)["transfer/effective_sample_size/source_0"]
        assert np.mean([value for _, value in found]) == pytest.approx(expected, abs=0.03)


def test_darc_pays_the_log_of_the_ratio_and_learns_from_the_source_alone(train):
    darc = {"transfer": {"mode": "darc", "density_ratio.method": "known", "darc_penalty": 0.5}}
    agent = trl_unlearn.load(
        train(
            LEARNS,
            GAMBLE,
            NO_CORRECTION,
            darc,
            "standardise=false",  # So that the penalty is in the rewards' own units.
            "env.kwargs.scale=5",
            "transfer.source.kwargs.scale=1",
        )
    )
    penalty = 0.8 * np.log(1 / 4) + 0.2 * np.log(4)
    assert agent.q_values(0) == pytest.approx([0.5, 0.8 + 0.5 * penalty], abs=0.1)


@pytest.mark.parametrize(("chance", "is_poor"), [(0.8, False), (1, True)])
def test_a_source_that_never_takes_the_targets_steps_is_named(train, caplog, chance, is_poor):
    how = {"source.kwargs.chance": chance, "density_ratio.method": "counts", "ratio": 2}
    run = train(LEARNS, GAMBLE, {"transfer": how, "dqn.updates": 1})
    assert ("transfer.source overlaps the target poorly" in caplog.text) == is_poor
    assert (summary(run)["metrics"]["transfer/overlap/source_0"] < 0.85) == is_poor


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["transfer.density_ratio.method=known"], "the dynamics of env are not known"),
        (["transfer.density_ratio.method=counts"], "needs discrete observations"),
        (["transfer.mode=darc", "dqn.n_step=2"], "set dqn.n_step=1"),
        (["transfer.density_ratio.method=known", "transfer.source.path=a.csv"], "is a log"),
    ],
)
def test_a_ratio_that_cannot_be_had_is_refused(train, tmp_path, change, cause):
    with pytest.raises(UserError, match=cause):
        train({"transfer.source.id": "CartPole-v1"}, change)
    assert not list(tmp_path.iterdir())
