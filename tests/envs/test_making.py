"""Wrappers and factory functions that a config names."""

import importlib
import json
import sys

import gymnasium as gym
import numpy as np
import pytest
from helpers import TINY, TINY_TRANSFER, model_bytes, replay, stop_at
from PIL import Image

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.configs.loading import load_config
from trl_unlearn.envs.making import env_maker
from trl_unlearn.methods.user_objects import UserObjects

FRAMES = "gymnasium.wrappers:FrameStackObservation"
STACKED = f"env.wrappers=[{{{FRAMES}: {{stack_size: 3}}}}]"
GRID = "trl_unlearn/RandomRewardGrid-v0"
SHIFTED_HOPPER = "env.id=trl_unlearn/ShiftedTask-v0 env.kwargs.task=Hopper-v5"
OWN = """
from __future__ import annotations

import functools

import gymnasium as gym
from gymnasium.wrappers import TimeLimit

CALLS = []
gym.register("shadowed-v0", "own_parts:plain", kwargs={"limit": 2})


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def plain(limit=5):
    env = gym.make("CartPole-v1")
    env = TimeLimit(env, limit)
    return env


@functools.wraps(plain)
def decorated():
    return plain(3)


def Acrobot():
    return plain(3)


def annotated() -> gym.Env[int, int]:
    return [plain()][0]


def delegating():
    def unrelated():
        return 1

    return plain(unrelated() * 5)


shadowed = plain


def mock(command=None):
    CALLS.append(command)


def mock_with_a_result(command=None) -> int:
    return mock(command)


def sometimes(command=None):
    result = gym.make("CartPole-v1")
    if command:
        result = mock(command)
    return result


def hides_a_name(command=None, plain=mock):
    return plain(command)


def recursive(command=None):
    CALLS.append(command)
    return recursive()


def runs_its_annotation(command=None) -> CALLS.append("annotation"):
    CALLS.append(command)


class Mock:
    def __init__(self, *args, command=None):
        CALLS.append(command)
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "own_parts.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_parts")
    del sys.modules["own_parts"], gym.registry["shadowed-v0"]


@pytest.mark.parametrize("name", ["plain", "annotated", "delegating"])
def test_a_factory_is_called(own, name):
    assert env_maker(f"own_parts:{name}", {}, "env")()._max_episode_steps == 5


def test_a_registered_name_comes_before_a_function(own):
    env = env_maker("own_parts:shadowed", {}, "env")()
    assert env.get_wrapper_attr("_max_episode_steps") == 2


@pytest.mark.parametrize("key", ["env", "transfer.source"])
def test_a_config_calls_nothing_else(own, train, key):
    names = "mock mock_with_a_result sometimes hides_a_name recursive runs_its_annotation Mock"
    arguments = {"command": "harmless"}
    for path in (f"own_parts:{name}" for name in names.split()):
        with pytest.raises(UserError, match="known to return an environment"):
            train(TINY, {f"{key}.id": path, f"{key}.kwargs": arguments})
        with pytest.raises(UserError, match=r"not a subclass of gymnasium\.Wrapper"):
            train(TINY, {f"{key}.wrappers": [{path: arguments}]})
    assert own.CALLS == []


@pytest.mark.parametrize(
    ("wrappers", "cause"),
    [
        ("[FlattenObservation]", "env.wrappers.0.id: should be module:Class"),
        ("[3]", "env.wrappers.0: should be module:Class"),
        ("[nowhere:Wrapper]", "env.wrappers: cannot import"),
        ("[gymnasium.wrappers:FrameStack]", "did you mean 'FrameStackObservation'"),
        (f"[{FRAMES}]", "cannot apply .*stack_size"),
    ],
)
def test_a_mistaken_wrapper_is_named(train, wrappers, cause):
    with pytest.raises(UserError, match=cause):
        train(TINY, f"env.wrappers={wrappers}")


def test_a_source_inherits_wrappers_only_with_the_environment():
    def shape(*overrides):
        config = load_config("dqn", STACKED, *overrides)
        return UserObjects().source_maker(config, 0)().observation_space.shape

    assert shape("transfer.source.kwargs.sutton_barto_reward=true") == (3, 4)
    assert shape("transfer.source.id=CartPole-v1") == (4,)
    assert shape(f"transfer.source.wrappers=[{{{FRAMES}: {{stack_size: 2}}}}]") == (2, 4)


@pytest.mark.parametrize("speed", ["seeds=[0,1,2,3,4,5,6,7]", "speed.batched=true"])
def test_no_batched_form_skips_a_wrapper(own, train, speed):
    run = train(TINY, "steps=20", "env.wrappers=[own_parts:Doubled]", speed)
    rewards = replay(run / "seed_0" if "seeds" in speed else run)["reward"]
    assert set(rewards.flatten()[:20].tolist()) == {2}


@pytest.mark.slow
def test_stacked_frames_resume_and_step_in_workers(own, train):
    settings = (
        TINY_TRANSFER,
        "env.id=own_parts:plain",
        STACKED,
        "transfer={mode: rwt, source.kwargs.limit: 7}",
    )
    stopped = train(*settings, "speed.workers=1", callback=stop_at(40))
    assert model_bytes(trl_unlearn.resume(stopped)) == model_bytes(train(*settings))
    assert trl_unlearn.load(stopped).act(np.zeros((3, 4), np.float32)) in (0, 1)


def test_stacked_frames_are_forgotten_exactly(train):
    settings = TINY, STACKED, "method=sharded", "unlearning.shards=2"
    run = train(*settings)
    assert trl_unlearn.forget(run, "1")["guarantee"] == "exact"
    without = trl_unlearn.load(train(*settings, "exclude_users=[1]"))
    seen = np.ones((3, 4), np.float32)
    assert np.array_equal(trl_unlearn.load(run).q_values(seen), without.q_values(seen))


@pytest.mark.slow
def test_wrapped_runs_are_swept_and_filmed(own, command, tmp_path):
    settings = f"env.id={GRID}", "env.kwargs.dims=2", "steps=20", "eval.episodes=1", "device=cpu"
    grid = f"env.wrappers=[[own_parts:Doubled, {{{FRAMES}: {{stack_size: 2}}}}]]"
    status, out, error = command("sweep", "dqn", *settings, "--grid", grid, "--json")
    assert status == 0, error
    run = json.loads(out)["runs"][0]["run"]
    assert command("eval", run, "--episodes", 1, "--gif", "a.gif")[0] == 0
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames > 1


def test_a_factory_passed_in_python_is_found_again(own, train):
    run = train(TINY, env=own.plain, callback=stop_at(40))
    assert trl_unlearn.eval(run, episodes=1)["return"] == 5
    trl_unlearn.resume(run, env=own.plain)
    # Earlier releases recorded no function by name.
    UserObjects(env=own.plain).require_named_in(load_config({"env.id": "<from Python>"}))
    with pytest.raises(UserError, match="cannot be replaced"):
        trl_unlearn.resume(run, env=own.annotated)


@pytest.mark.parametrize("name", ["decorated", "Acrobot"])
def test_a_factory_is_not_recorded_by_a_name_that_finds_something_else(own, name):
    passed = getattr(importlib.import_module("own_parts"), name)
    assert UserObjects(env=passed).as_overrides() == {"env.id": "<from Python>"}


def test_an_environments_own_mentor_sees_through_wrappers():
    track = "trl_unlearn/Track-v0"
    plain = env_maker(track, {}, "env")()
    stacked = env_maker(track, {}, "env", [(FRAMES, {"stack_size": 3})])()
    seen, frames = plain.reset(seed=0)[0], stacked.reset(seed=0)[0]
    for _ in range(30):
        action = plain.get_wrapper_attr("mentor")(seen)
        assert stacked.get_wrapper_attr("mentor")(frames) == action
        seen, frames = plain.step(action)[0], stacked.step(action)[0]


@pytest.mark.parametrize("missing", ["mujoco", "imageio"])
@pytest.mark.parametrize("task", ["env.id=Hopper-v5", SHIFTED_HOPPER])
def test_a_mujoco_task_names_its_extra(missing, task, monkeypatch, command):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, missing, None)
    status, _, error = command("train", "dqn", *task.split())
    assert status == 2
    assert "pip install 'trl_unlearn[mujoco]'" in error
    assert error.count("pip install") == 1
