"""Another device's rounding is not taken for a fault, nor are equal bits claimed there."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from forgetting_helpers import MARKED, settings_of
from helpers import summary

import trl_unlearn
from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.people import Visit
from trl_unlearn.core.spaces import describe
from trl_unlearn.core.state import load_state, save_state
from trl_unlearn.envs import balance_pole
from trl_unlearn.envs.batched import batched_form
from trl_unlearn.methods.sharded import shard_trainer
from trl_unlearn.methods.sharded.unlearn import ShardedRevision
from trl_unlearn.rollout.determinism import Played, replays_alike


@pytest.fixture(scope="module")
def played():
    """Long episodes of CartPole, each step of which is one bit off in double precision."""
    task, count, steps = batched_form(gym.make("CartPole-v1"), Backend()), 4, 400
    state = np.array([task.begin(seed)[0] for seed in range(count)]).T.copy()
    seen, actions = [task.observe(state).astype("f")], []
    for _ in range(steps):
        actions.append(np.array([balance_pole(each) for each in seen[-1]]))
        state = np.nextafter(task.step(state, actions[-1], None)[0], np.inf)
        seen.append(task.observe(state).astype("f"))
    seen, actions = np.array(seen), np.array(actions)
    return [
        Played(Visit(0, None, at), seen[:, at], actions[:, at], np.ones(steps), False)
        for at in range(count)
    ]


def alike(episodes, gravity=9.8, **options):
    env = gym.make("CartPole-v1")
    env.unwrapped.gravity = gravity
    spaces = {
        "observations": describe(env.observation_space),
        "actions": describe(env.action_space),
    }
    return replays_alike(env, Codecs.from_description(spaces), episodes, **options)


def test_the_replay_check_tells_rounding_from_another_environment(played):
    assert alike(played)
    assert not alike(played, exactly=True)
    assert not alike(played, gravity=9.9)
    assert not alike([played[0]._replace(rewards=played[0].rewards * 1.001)])


def test_shards_train_on_the_cpu_unless_told_otherwise(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    run = train(settings_of("logged", tmp_path), "device=auto", progress=True)
    assert summary(run)["device"] == "cpu"
    assert "Training on the CPU" in capsys.readouterr().err
    receipt = trl_unlearn.forget(run, MARKED, audit=True)
    assert (receipt["equal_bits"], receipt["audit"]["passed"]) == (True, True)


@pytest.fixture
def elsewhere(monkeypatch):
    """Trains as another device would: its snapshots say so, and its weights are a bit off."""

    def snapshots(trainer, taken=shard_trainer.ShardTrainer.snapshots):
        for each in (states := taken(trainer)):
            each["arithmetic"] = [each["arithmetic"][-1] | {"device": "cuda"}]
            weights = each["job"]["learner"]["weights"]
            weights |= {name: value * (1 + 1e-6) for name, value in weights.items()}
        return states

    def train(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(shard_trainer.ShardTrainer, "snapshots", snapshots)
            return trl_unlearn.train(*arguments, **options)

    return train


@pytest.mark.parametrize("kind", ["sharded", "transfer", "logged"])
def test_an_honest_deletion_from_another_device_is_not_refuted(kind, elsewhere, tmp_path):
    run = elsewhere(settings_of(kind, tmp_path), out=tmp_path / "run")
    for user in (MARKED, "bob"):
        receipt = trl_unlearn.forget(run, user, audit=True)
        assert (receipt["guarantee"], receipt["equal_bits"]) == ("exact", False)
        assert receipt["audit"]["finding"].startswith("Inconclusive")
    assert "bit for bit" not in (run / "receipts" / "0002.txt").read_text()

    model = load_state(run / "model.safetensors")
    next(iter(next(iter(model["shards"].values())).values())).add_(1)
    save_state(run / "model.safetensors", model)
    assert trl_unlearn.audit(run)["refuted"]


@pytest.mark.parametrize("override", ["threads=2", "speed.batched=true"])
def test_equal_bits_are_claimed_on_one_thread_alone(train, tmp_path, override):
    run = train(settings_of("sharded", tmp_path), override)
    assert trl_unlearn.forget(run, MARKED)["equal_bits"] is False


def test_a_dishonest_deletion_is_refuted_on_the_receipt(train, command, tmp_path, monkeypatch):
    run = train(settings_of("logged", tmp_path))
    monkeypatch.setattr(ShardedRevision, "_clean_stops", lambda own, *_: own._stops)
    assert command("forget", run, "--user", MARKED, "--audit")[0] == 1
    assert "FAILED" in (run / "receipts" / "0001.txt").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("batched", ["null", "true"])
def test_a_deletion_on_cuda_is_exact_and_is_not_refuted(train, batched):
    settings = "method=sharded", "steps=4000", "unlearning.shards=16", "device=cuda"
    run = train("dqn_cartpole", *settings, f"speed.batched={batched}")
    receipt = trl_unlearn.forget(run, "3", audit=True)
    assert (receipt["guarantee"], receipt["equal_bits"]) == ("exact", False)
    assert receipt["audit"]["passed"] is not False
