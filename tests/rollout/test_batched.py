"""The batched forms against Gymnasium's, step by step and over whole runs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium.envs.classic_control import CartPoleEnv
from helpers import (
    TINY,
    TINY_PLANNER,
    TINY_SAC,
    TINY_TRANSFER,
    curves,
    model_bytes,
    replay,
    stop_at,
)

import trl_unlearn
from trl_unlearn.core.arrays import Backend
from trl_unlearn.envs.batched import batched_form
from trl_unlearn.envs.dynamics import CartPoleDynamics
from trl_unlearn.rollout.batched_collector import BatchedCollector

GRID, TRACK, SHIFTED = (
    f"trl_unlearn/{name}-v0" for name in ("RandomRewardGrid", "Track", "ShiftedTask")
)
SHIFT = {"scale": 2, "offset": -1, "weights": [0.5, 1, 0, 3], "action_bonus": [0, 0.25]}
TASKS = {
    "cartpole": ("CartPole-v1", {}),
    "cut short": ("CartPole-v1", {"max_episode_steps": 11}),
    "shifted": (SHIFTED, {"reward": SHIFT, "physics": {"length": 0.9, "force_mag": 4}}),
    "pendulum": ("Pendulum-v1", {"max_episode_steps": 40, "g": 7}),
    "grid": (GRID, {"size": 3, "shift": 0.5}),
    "noisy grid": (GRID, {"slip": 0.4, "reward_noise": 0.2, "horizon": 5}),
    "line": (TRACK, {"dims": 1, "half_width": 0.08}),
    "track": (TRACK, {"dims": 4, "max_episode_steps": 45}),
}
BACKENDS = {
    "numpy": Backend(),
    "torch": Backend(torch.device("cpu")),
    "cuda": pytest.param(Backend(torch.device("cuda")), marks=pytest.mark.gpu),
}
NOISY_GRID = {"env.kwargs.slip": 0.3, "env.kwargs.reward_noise": 0.1, "env.kwargs.horizon": 5}
LONG_CHUNKS = {"dqn.train_every": 50, "log.every": 120, "eval.every": 0, "checkpoint.every": 0}
SHORT_PENDULUM = {"env.id": "Pendulum-v1", "env.kwargs.max_episode_steps": 25}
EXACT = {
    "cartpole": ["dqn", TINY, "seeds=[0,1]", "env.kwargs.max_episode_steps=14"],
    "long chunks": ["dqn", TINY, LONG_CHUNKS, "roster=[ann,bob,ann]", "seeds=[1]"],
    "one-step episodes": ["rwt_dqn_grid", TINY_TRANSFER, LONG_CHUNKS, "env.kwargs.horizon=1"],
    "rwt": ["rwt_dqn_grid", TINY_TRANSFER, NOISY_GRID, "eval.episodes=13"],
    "evaluation cut off": ["dqn", TINY, "eval.max_steps=9", "eval.keep_best=true"],
    "pendulum": ["sac", TINY_SAC, "seeds=[0,1]", SHORT_PENDULUM],
    "planner": ["rwt_tabular_grid", TINY_PLANNER],
}


def on(task):
    return dict(zip(("env.id", "env.kwargs"), TASKS[task], strict=True))


def last_seed(run):
    return max(run.glob("seed_*"), default=run)


@pytest.fixture
def batches(monkeypatch):
    """The batched collectors that are made."""
    made, real = [], BatchedCollector.__init__
    monkeypatch.setattr(BatchedCollector, "__init__", lambda *how: made.append(1) or real(*how))
    return made


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
@pytest.mark.parametrize("task", TASKS)
def test_each_step_is_gymnasiums(task, backend):
    name, kwargs = TASKS[task]
    form, envs = batched_form(gym.make(name, **kwargs), backend), {}
    starts, generators = zip(*(form.begin(seed) for seed in range(6)), strict=True)
    for seed in range(6):
        envs[seed] = gym.make(name, **kwargs)
        envs[seed].reset(seed=seed)
    noise = np.stack([form.noise(rng, 60)[:, : form.draws] for rng in generators], -1)
    state, events = backend.put(np.array(starts, float).T), 0
    (space := envs[0].action_space).seed(0)
    taken = np.array([[space.sample() for _ in envs] for _ in noise])
    for actions, own_noise in zip(taken, noise, strict=True):
        reached, *outcome = form.step(state, backend.put(actions), backend.put(own_noise))
        found = form.observe(reached), *outcome, form.catastrophes(state, reached)
        for at, env in list(envs.items()):
            seen, reward, terminated, truncated, harm = (backend.get(each)[at] for each in found)
            *theirs, info = env.step(actions[at])
            assert seen == pytest.approx(theirs[0], abs=1e-6)
            assert reward == pytest.approx(theirs[1], abs=1e-6)
            assert (terminated, truncated, harm) == (*theirs[2:], info.get("catastrophe", 0))
            events += terminated or truncated or harm
            if terminated or truncated:
                del envs[at]
        state = reached
    assert events >= 4


def test_the_pendulum_rounds_as_gymnasiums_over_many_steps():
    env = gym.make("Pendulum-v1", max_episode_steps=10**6)
    form, space = batched_form(env, Backend()), env.action_space
    state = np.array(form.begin(0)[0])[:, None]
    space.seed(0)
    for _ in range(4_000):
        state, reward, *_ = form.step(state, (action := space.sample())[None], None)
        assert reward[0] == env.step(action)[1]


@pytest.mark.parametrize("case", EXACT)
def test_a_batched_run_has_the_same_bits(train, batches, case):
    in_turn = last_seed(train(*EXACT[case], "speed.batched=false"))
    assert not batches
    batched = last_seed(train(*EXACT[case], "speed.batched=true"))
    assert batches
    assert model_bytes(batched) == model_bytes(in_turn)
    assert curves(batched) == curves(in_turn)
    torch.testing.assert_close(replay(batched), replay(in_turn), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["cartpole", "pendulum", "rwt"])
def test_a_run_may_change_how_it_steps_at_any_checkpoint(train, case):
    run = train(*EXACT[case], "speed.batched=true", callback=stop_at(30))
    for batched, stop in ((False, 70), (True, 90), (True, 999)):
        config = yaml.safe_load((run / "config.yaml").read_text())
        (run / "config.yaml").write_text(yaml.dump(config | {"speed": {"batched": batched}}))
        trl_unlearn.resume(run, callback=stop_at(stop))
    unbroken = last_seed(train(*EXACT[case]))
    assert model_bytes(last_seed(run)) == model_bytes(unbroken)
    assert curves(last_seed(run)) == curves(unbroken)


@pytest.mark.parametrize("task", ["shifted", "track"])
def test_a_form_that_rounds_otherwise_resumes_and_stays_close(train, task):
    config = TINY | on(task) | {"speed.batched": True, "exploration.end": 1}
    run = trl_unlearn.resume(train(config, callback=stop_at(50)))
    unbroken, in_turn = train(config), train(config, "speed.batched=false")
    assert (model_bytes(run), curves(run)) == (model_bytes(unbroken), curves(unbroken))
    torch.testing.assert_close(replay(run), replay(in_turn))
    assert curves(run).get("safety/catastrophes") == curves(in_turn).get("safety/catastrophes")


def test_a_shard_retrained_alone_equals_one_in_a_batch(train, batches):
    config = TINY | on("noisy grid") | {"method": "sharded", "steps": 320, "unlearning.shards": 8}
    config = {key: config[key] for key in config.keys() - {"log", "checkpoint"}}
    run, fresh = train(config), train(config, {"exclude_users": ["20"]})
    assert len(batches) == 2
    assert trl_unlearn.forget(run, "20")["guarantee"] == "exact"
    assert model_bytes(run) == model_bytes(fresh)


def test_only_what_keeps_every_bit_is_batched_unasked(train, batches, monkeypatch):
    many = TINY | {"steps": 2, "eval.every": 0, "seeds": list(range(8))}
    train(many, on("track"))
    train(many, on("shifted"))
    train(many, env=lambda: gym.make("CartPole-v1"))  # It might vary its copies.
    assert not batches
    train(many)
    assert len(batches) == 1

    real = CartPoleDynamics.step
    monkeypatch.setattr(
        CartPoleDynamics, "step", lambda own, state, *how: real(own, state * (1 + 1e-15), *how)
    )
    train(many)
    assert len(batches) == 1


def test_what_may_step_otherwise_has_no_form(train, caplog):
    class Heavy(CartPoleEnv):
        pass

    wrapped = gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 0.5)
    for env in (Heavy(), wrapped, gym.make("CartPole-v1", sutton_barto_reward=True)):
        assert batched_form(env, Backend()) is None
    train(TINY, "steps=20", "env.id=Acrobot-v1", "eval.every=0", "speed.batched=true")
    assert "env has no batched form" in caplog.text


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_state_that_is_not_finite_stops_the_run(train):
    broken = {"env.id": SHIFTED, "env.kwargs": {"physics": {"length": 0}}, "eval.every": 0}
    with pytest.raises(trl_unlearn.RunError, match=r"at step 1, in the env.* is not finite"):
        train(TINY, broken, "speed.batched=true")
