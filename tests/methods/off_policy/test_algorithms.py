"""An algorithm with continuous actions gets transfer, shards and deletion from one registration."""

import functools
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from forgetting_helpers import MARKED, ROSTER, write_csv
from helpers import TINY, curves, model_bytes, replay, stop_at, summary
from toy_algorithm import Actors, Aim, BatchedDrift, Drift, GaussianNoise

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.agents.nn.features import Features
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.people import source_visit
from trl_unlearn.core.spaces import describe
from trl_unlearn.methods.off_policy.algorithms import ALGORITHMS
from trl_unlearn.methods.off_policy.dqn import Dqn
from trl_unlearn.methods.sharded.unlearn import ShardedRevision
from trl_unlearn.rollout.batched_collector import BatchedCollector
from trl_unlearn.rollout.collector import Collector
from trl_unlearn.rollout.env_runner import EnvRunner, EnvSlot
from trl_unlearn.rollout.vector import SyncVectorEnv

AIM = {
    "device": "cpu",
    "env.id": "toy_algorithm:Aim",
    "steps": 150,
    "lr": 1.0,
    "batch_size": 16,
    "eval": {"every": 70, "episodes": 2},
    "log.every": 10,
}
# Its actions have other bounds than the target's.
SOURCE = {"transfer": {"mode": "pool", "source.kwargs": {"reach": 1.5}, "ratio": 2}}
DARC = {"transfer": {"source.kwargs.offset": 1, "mode": "darc", "ratio": 2}}
SHARDS = {"method": "sharded", "roster": ROSTER, "unlearning": {"shards": 3, "snapshot_every": 35}}
LOGGED = {
    "method": "logged",
    "data.generated_episodes": 30,
    "unlearning": {"shards": 3, "snapshot_every": 35, "slices": 3},
}
FORGETTING = {
    "sharded": ([SHARDS], MARKED),
    "transfer": ([SHARDS, SOURCE, "unlearning.pretrain=12"], MARKED),
    "logged": ([LOGGED], "7"),
}
# The toy has no bias, with which to undo the centring of its inputs.
UNSCALED = "standardise=false"
DQN = ALGORITHMS["dqn"]
POINT = np.float32([0.8, -0.5])


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    """It takes DQN's place, and so its keys."""
    monkeypatch.setitem(ALGORITHMS, "dqn", "toy_algorithm:Toy")


def miss(run):
    return np.abs(trl_unlearn.load(run).act(POINT)[:, 0] - POINT).max()


def test_it_learns_online_and_every_command_gives_its_actions(train, tmp_path):
    run = train(AIM, UNSCALED, "steps=500")
    agent, actions = trl_unlearn.load(run), replay(run)["action"]
    assert miss(run) < 0.3 < 0.6 < miss(train(AIM, "steps=1"))
    assert agent.act(POINT) in Aim().action_space
    assert (actions.shape, actions.dtype) == ((19, 1, 2), torch.float32)
    assert summary(run)["metrics"]["train/exploration"] == 0.5

    (played,) = trl_unlearn.eval(run, episodes=5)["runs"]
    assert played["return"] > 0.85 * played["episode_length"]
    points = write_csv(tmp_path / "points.csv", [{"obs_0": 0.8, "obs_1": -0.5}])
    first, second = agent.act(POINT).tolist()
    assert trl_unlearn.predict(run, points) == {"action_0": first, "action_1": second}
    with pytest.raises(UserError, match="no action values"):
        agent.q_values(POINT)


@pytest.mark.slow
def test_stops_other_seeds_and_workers_change_no_bit(train):
    alone = train(AIM, SOURCE)
    resumed = trl_unlearn.resume(train(AIM, SOURCE, callback=stop_at(50)))
    together = train(AIM, SOURCE, "seeds=[1,0]", "speed.workers=1") / "seed_0"
    assert model_bytes(alone) == model_bytes(resumed) == model_bytes(together)
    assert curves(alone) == curves(resumed)
    assert replay(alone, "source")["action"].shape == (19, 2, 2)


@pytest.mark.parametrize("method", ["kernel", "classifier"])
def test_darc_runs_with_either_ratio_and_keeps_every_bit(train, method):
    settings = AIM, DARC, {"transfer.density_ratio.method": method, "steps": 70}
    alone, together = train(*settings), train(*settings, "seeds=[1,0]") / "seed_0"
    resumed = trl_unlearn.resume(train(*settings, callback=stop_at(30)))
    assert model_bytes(alone) == model_bytes(resumed) == model_bytes(together)
    assert model_bytes(alone) != model_bytes(train(*settings, "transfer.darc_penalty=0"))
    assert 0 < summary(alone)["metrics"]["transfer/overlap/source_0"] <= 1


def test_the_batched_collector_gives_the_same_records_and_state():
    codecs = Codecs.from_description(
        {"observations": describe(Aim.observation_space), "actions": describe(Drift().action_space)}
    )
    slots = [EnvSlot(functools.partial(source_visit, 0, copy), "") for copy in range(4)]
    noise = GaussianNoise(
        Actors(codecs, [0, 1], Features(codecs.observations)), codecs.actions, 0.5
    )
    runners = SyncVectorEnv([EnvRunner(Drift(), codecs, *slot) for slot in slots])
    generators = [[np.random.default_rng(seed) for seed in (0, 1)] for _ in range(2)]
    plain = Collector(runners, generators[0], noise, codecs)
    batched = BatchedCollector(BatchedDrift(), slots, generators[1], noise, codecs, graphs=False)
    (records, episodes), (same_records, same_episodes) = (
        plain.collect(0, 43),
        batched.collect(0, 43),
    )
    assert records.action.shape == same_records.action.shape == (2, 43, 2, 2)
    assert (records == same_records).all()
    assert episodes == same_episodes
    ours, theirs = (each.member_state(1)["lanes"]["1"]["actions"] for each in (plain, batched))
    assert (ours.shape, ours.dtype) == ((3, 2), theirs.dtype)
    assert ours.equal(theirs)


def test_it_learns_from_a_source_a_start_and_an_earlier_run(train):
    tuned = train(
        AIM, UNSCALED, SOURCE, {"transfer": {"mode": "finetune", "pretrain": 1004}}, "steps=1"
    )
    assert miss(tuned) < 0.3
    earlier = train(AIM, UNSCALED, "steps=500")
    started = train(AIM, UNSCALED, {"transfer.start": earlier}, "steps=1", "seed=3")
    assert miss(started) == miss(earlier)
    pooled = train(AIM, {"transfer": {"mode": "pool", "source.run": earlier}}, "steps=40")
    assert miss(pooled) < miss(train(AIM, "steps=40"))


@pytest.mark.parametrize("kind", FORGETTING)
def test_forgetting_in_shards_equals_retraining(train, kind):
    settings, user = FORGETTING[kind]
    run, never = train(AIM, *settings), train(AIM, *settings, {"exclude_users": [user]})
    assert model_bytes(run) != model_bytes(never)
    receipt = trl_unlearn.forget(run, user)
    assert model_bytes(run) == model_bytes(never)
    assert (receipt["guarantee"], receipt["cost"]["shards_rewound"]) == ("exact", 1)
    (audited,) = trl_unlearn.audit(run)["runs"]
    assert audited["equals_retraining"]
    assert audited["membership"]["people"] > 0
    assert trl_unlearn.load(run).act(POINT) in Aim().action_space


def test_a_deletion_that_kept_their_snapshots_would_be_caught(train, monkeypatch):
    monkeypatch.setattr(ShardedRevision, "_clean_stops", lambda own, *_: own._stops)
    run, never = train(AIM, SHARDS), train(AIM, SHARDS, {"exclude_users": [MARKED]})
    trl_unlearn.forget(run, MARKED)
    assert model_bytes(run) != model_bytes(never)


def test_an_environment_that_answers_an_action_differently_is_noticed(train, monkeypatch):
    run, step = train(AIM, SHARDS), Aim.step
    monkeypatch.setattr(Aim, "step", lambda env, action: step(env, action[::-1]))
    assert trl_unlearn.forget(run, MARKED)["guarantee"] != "exact"


def test_a_run_resumes_with_other_bounds_on_observations_but_not_on_actions(train, monkeypatch):
    run = train(AIM, callback=stop_at(50))
    monkeypatch.setattr(Aim, "observation_space", gym.spaces.Box(-9, 9, (2,)))
    assert summary(trl_unlearn.resume(run, callback=stop_at(90)))["step"] == 90
    monkeypatch.setattr(Aim.__init__, "__defaults__", (3.0, 0.0))
    with pytest.raises(UserError, match="not those that the run began with"):
        trl_unlearn.resume(run)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"method": "hedge", "mentor.id": "terminal"}, "method hedge needs discrete actions"),
        ({"method": "mentored"}, "method mentored needs discrete actions"),
        ({"method": "kernel"}, "env: the action space is continuous"),
        ({"transfer": {"source.kwargs.offset": 1, "guard": True}}, "an expert for each source"),
        (DARC | {"transfer.density_ratio.method": "known"}, "known needs discrete actions"),
        (DARC | {"transfer.density_ratio.method": "counts"}, "counts needs discrete actions"),
    ],
)
def test_what_needs_more_of_an_algorithm_says_so(tmp_path, change, cause):
    with pytest.raises(UserError, match=cause):
        trl_unlearn.train({"env.id": "toy_algorithm:Aim"}, change, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "change", [{"method": "logged"}, {"transfer": {"source.kwargs.offset": 1, "mode": "darc"}}]
)
def test_dqn_refuses_continuous_actions_before_any_other_work(tmp_path, monkeypatch, change):
    monkeypatch.setitem(ALGORITHMS, "dqn", DQN)
    monkeypatch.delattr(Aim, "step")
    with pytest.raises(UserError, match=r"^env: the action space is continuous"):
        trl_unlearn.train({"env.id": "toy_algorithm:Aim"}, change, out=tmp_path / "run")


def test_a_gate_takes_no_substitute_from_a_policy_without_values(train, monkeypatch):
    def only_acting(algorithm, *how, real=Dqn.policy, **options):
        return SimpleNamespace(act=real(algorithm, *how, **options).act)

    monkeypatch.setitem(ALGORITHMS, "dqn", DQN)
    gated = [TINY, {"env.id": "trl_unlearn/Track-v0", "mentor.id": "env", "eval.max_steps": 9}]
    usual, plain = train(*gated), train(*gated, "gate.substitute=false")
    monkeypatch.setattr(Dqn, "policy", only_acting)
    assert model_bytes(train(*gated)) == model_bytes(plain) != model_bytes(usual)
    assert "eval/optimality" not in curves(train(TINY, "env.id=FrozenLake-v1"))
