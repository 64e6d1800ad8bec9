"""SAC from end to end: it learns in any units, transfers, forgets in shards, and exports."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from export_helpers import same_answers
from forgetting_helpers import MARKED, ROSTER
from gymnasium.spaces import Box, Dict, Discrete
from helpers import TINY_SAC, curves, job_state, model_bytes, replay, stop_at, summary
from toys import Perceptron

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.agents.sac.learner import SacLearner
from trl_unlearn.agents.sac.policy import ActorModule
from trl_unlearn.configs.loading import load_config
from trl_unlearn.methods.off_policy.algorithms import ALGORITHMS
from trl_unlearn.methods.sharded.unlearn import ShardedRevision

LEARNS = {
    "device": "cpu",
    "env.id": "test_sac:Dose",
    "steps": 600,
    "lr": 1e-2,
    "batch_size": 32,
    "network.hidden": [32],
    "sac.warmup": 100,
    "eval.every": 0,
}
SOURCE = {"transfer": {"mode": "rwt", "source.kwargs.offset": 0.5}}
SHARDS = {"method": "sharded", "roster": ROSTER, "unlearning": {"shards": 3, "snapshot_every": 35}}
VARIANTS = {
    "plain": {},
    "layer norm": {"network.layer_norm": True},
    "encoder": {"network.module": "toys:Perceptron"},
    "rwt": SOURCE,
    "pool": SOURCE | {"transfer.mode": "pool"},
    "finetune": SOURCE | {"transfer.mode": "finetune", "transfer.pretrain": 30},
    "two sources": {
        "transfer.mode": "rwt",
        "transfer.sources": [{"kwargs": {"offset": each}} for each in (0.2, -0.3)],
    },
    "shards": SHARDS,
    "shards from a start": SHARDS | SOURCE | {"unlearning.pretrain": 30},
}
SIGNS = np.linspace(-0.9, 0.9, 19)


class Dose(gym.Env):
    """Pays most for a dose that follows a sign: half of it, plus `offset`, of the way to a bound.

    It has no units of its own: `pay`, the sign's `factor` and `shift`, and `bounds` give them.
    """

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, offset=0.0, pay=1.0, factor=1.0, shift=0.0, bounds=(-1, 1)):
        self.offset, self.pay, self.factor, self.shift = offset, pay, factor, shift
        self.action_space = Box(*bounds, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.uniform(-1, 1)
        return self.shown(self.sign), {}

    def shown(self, sign):
        return np.array([sign * self.factor + self.shift])

    def share(self, action):
        low, high = self.action_space.low[0], self.action_space.high[0]
        return 2 * (float(action[0]) - low) / (high - low) - 1

    def step(self, action):
        assert action in self.action_space
        miss = self.share(action) - self.sign / 2 - self.offset
        return self.shown(self.sign), self.pay * (1 - miss**2), True, False, {}


class Fork(Dose):
    """Pays for going to either side, and not for the middle."""

    def step(self, action):
        return self.shown(self.sign), -abs(abs(self.share(action)) - 0.7), True, False, {}


class Seeing(gym.Env):
    observation_space = Dict(camera=Box(0, 255, (8, 8, 3), "uint8"), mode=Discrete(3))
    # Its second entry is fixed.
    action_space = Box(np.array([0.0, 5.0]), np.array([1e-3, 5.0]), dtype=np.float64)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), action[0], True, False, {}


def shares(run, **units):
    agent, env = trl_unlearn.load(run), Dose(**units)
    return np.array([env.share(agent.act(env.shown(sign))) for sign in SIGNS])


def miss(run, **units):
    return np.abs(shares(run, **units) - SIGNS / 2).mean()


def test_it_learns_in_the_tasks_own_units_and_keeps_its_target_entropy(train):
    units = {"pay": 1e6, "factor": 1e3, "shift": 1.7e9, "bounds": [200, 1400]}
    run = train("sac", LEARNS, {"env.kwargs": units})
    assert miss(run, **units) < 0.08
    metrics = summary(run)["metrics"]
    assert metrics["train/q_value"] == pytest.approx(1e6, rel=0.1)
    assert metrics["train/entropy"] == pytest.approx(-1, abs=0.5)
    assert metrics["train/temperature"] < 0.05


@pytest.mark.parametrize(("seed", "variant"), list(enumerate(VARIANTS)))
@pytest.mark.slow
def test_other_units_give_the_same_actions_in_those_units(train, seed, variant):
    rng = np.random.default_rng(seed)
    factor, width = (10 ** rng.uniform(-6, 6, 2)).tolist()
    units = {"pay": [1e-4, 1e6][seed % 2], "factor": factor, "shift": factor * 1e6}
    units["bounds"] = [3 * width, 4 * width]
    plain, other = (
        train(TINY_SAC, VARIANTS[variant], "env.id=test_sac:Dose", {"env.kwargs": each})
        for each in ({}, units)
    )
    assert np.ptp(shares(plain)) > 0.01
    np.testing.assert_allclose(shares(other, **units), shares(plain), atol=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_stop_and_other_seeds_change_no_bit_and_the_export_acts_alike(train, variant):
    alone = train(TINY_SAC, VARIANTS[variant])
    resumed = trl_unlearn.resume(train(TINY_SAC, VARIANTS[variant], callback=stop_at(50)))
    together = train(TINY_SAC, VARIANTS[variant], "seeds=[2,1,0]") / "seed_0"
    assert model_bytes(alone) == model_bytes(resumed) == model_bytes(together)
    assert curves(alone) == curves(resumed) == curves(together)
    if variant in ("encoder", "shards from a start"):
        same_answers(alone, trl_unlearn.export(alone))


def test_a_resumed_run_that_drew_its_first_noise_again_would_be_noticed(train, monkeypatch):
    def forgetful(learner, member, state, load=SacLearner.load_member_state):
        load(learner, member, state | {"generator": learner.member_state(member)["generator"]})

    monkeypatch.setattr(SacLearner, "load_member_state", forgetful)
    resumed = trl_unlearn.resume(train(TINY_SAC, callback=stop_at(50)))
    assert curves(resumed) != curves(train(TINY_SAC))


def test_it_takes_images_and_bounds_that_are_tiny_or_equal(train):
    run = train(TINY_SAC, "steps=30", env=Seeing)
    seen, _ = Seeing().reset(seed=0)
    assert trl_unlearn.load(run).act(seen) in Seeing.action_space


def test_an_encoder_learns_in_the_actor_and_in_both_critics(train):
    first, last = (
        job_state(train(TINY_SAC, {"steps": steps}, network=Perceptron))["learner"]["weights"]
        for steps in (1, 30)
    )
    encoders = [name for name in first if ".encoder." in name and name.endswith("weight")]
    assert {name.split(".")[0] for name in encoders} == {"actor", "critic_0", "critic_1"}
    assert not any(first[name].equal(last[name]) for name in encoders)


def test_the_warm_up_is_uniform_unless_there_is_a_start(train):
    keys = LEARNS | {"sac.warmup": 400, "steps": 400, "env.kwargs.bounds": [2, 6]}
    taken = replay(train("sac", keys))["action"].ravel()
    assert np.quantile(taken, [0, 0.25, 0.5, 1]) == pytest.approx([2, 3, 4, 6], abs=0.25)
    started = train("sac", keys, {"transfer.start": train("sac", keys, "steps=900")})
    assert replay(started)["reward"].mean() > 0.9


def test_rwt_corrects_a_source_that_misleads_pooling(train):
    rwt, pooled = (train("sac", LEARNS, SOURCE, f"transfer.mode={m}") for m in ("rwt", "pool"))
    assert miss(rwt) < 0.1 < 0.18 < miss(pooled)


@pytest.mark.parametrize("variant", ["shards", "shards from a start"])
def test_forgetting_in_shards_equals_retraining(train, variant):
    run = train(TINY_SAC, VARIANTS[variant])
    never = train(TINY_SAC, VARIANTS[variant], {"exclude_users": [MARKED]})
    assert model_bytes(run) != model_bytes(never)
    receipt = trl_unlearn.forget(run, MARKED)
    assert model_bytes(run) == model_bytes(never)
    assert (receipt["guarantee"], receipt["cost"]["shards_rewound"]) == ("exact", 1)
    assert trl_unlearn.audit(run)["runs"][0]["equals_retraining"]


def test_a_deletion_that_kept_their_snapshots_would_be_caught(train, monkeypatch):
    monkeypatch.setattr(ShardedRevision, "_clean_stops", lambda own, *_: own._stops)
    run, never = train(TINY_SAC, SHARDS), train(TINY_SAC, SHARDS, {"exclude_users": [MARKED]})
    trl_unlearn.forget(run, MARKED)
    assert model_bytes(run) != model_bytes(never)


def test_shards_that_go_to_either_side_do_not_meet_in_the_middle(train, monkeypatch):
    keys = {"env.id": "test_sac:Fork", "steps": 1600, "unlearning.shards": 4}
    run = train("sac", LEARNS, "method=sharded", keys)
    assert abs(shares(run)).min() > 0.5
    monkeypatch.setattr(ActorModule, "choose", lambda _, features, actions: actions.mean(0))
    assert abs(shares(run)).min() < 0.3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"env.kwargs.bounds": [0, 3.4e38]}, "entry 0 runs from 0 to 3.4e.38"),
        ({"env.id": "CartPole-v1"}, "continuous actions .* train `dqn`"),
        (SOURCE | {"transfer.guard": True}, "which only dqn has"),
        ({"dqn.warmup": 5}, "unknown key 'dqn"),
        (
            {"method": "sharded", "algorithm": "ppo"},
            "should be one of dqn, sac, bc, iql; got 'ppo'",
        ),
        ({"method": "logged"}, "sac needs an environment"),
    ],
)
def test_what_it_cannot_do_is_said_before_any_file_is_written(tmp_path, change, cause):
    with pytest.raises(UserError, match=cause):
        trl_unlearn.train("sac", LEARNS, change, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_unbounded_box_and_dqn_are_told_what_to_do(train, monkeypatch):
    with pytest.raises(UserError, match=r"continuous.*the config `sac`"):
        train("dqn", "env.id=Pendulum-v1")
    monkeypatch.setattr(Seeing, "action_space", Box(np.float32([0, 0]), np.float32([1, np.inf])))
    with pytest.raises(UserError, match="entry 1 runs from 0 to inf"):
        train("sac", env=Seeing)


def test_the_algorithm_decides_a_shards_keys():
    assert load_config({"algorithm": "sac"}).method == "sac"
    sharded = load_config("sac", "method=sharded")
    assert (sharded.sac.tau, sharded.value_of("dqn"), sharded.eval.keep_best) == (
        0.005,
        None,
        False,
    )
    assert load_config("exact_dqn_logged").weight_decay == 0.5


def test_a_stored_model_names_its_algorithm(train, monkeypatch):
    run = train(TINY_SAC, "steps=1")
    assert trl_unlearn.load(run).module(torch.zeros(3, 2)).shape == (3, 2, 1)
    monkeypatch.delitem(ALGORITHMS, "sac")
    with pytest.raises(UserError, match="there is no algorithm 'sac'"):
        trl_unlearn.load(run)
