"""Observations that float32 would round, such as timestamps, from their source to an export."""

from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from export_helpers import program_in
from gymnasium.spaces import Box, Dict, Discrete
from helpers import TINY, model_bytes, replay, stop_at

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.people import Forgotten, all_but
from trl_unlearn.core.spaces import Leaf
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.demonstrations import read_demonstrations
from trl_unlearn.data.observations import read_observations
from trl_unlearn.data.stored import load_log
from trl_unlearn.envs.making import env_maker
from trl_unlearn.methods.rl.dataset import find_log, spaces_of
from trl_unlearn.methods.rl.environments import EnvFactory, fit_for
from trl_unlearn.store.run_folder import RunFolder

# Float32 rounds this, and each of the 60 seconds after it, to the same number.
NOON = 1_700_000_000
SHARDS = TINY | {"method": "sharded", "unlearning.shards": 2, "roster": list("abcdef")}
SHARDS = {key: SHARDS[key] for key in SHARDS.keys() - {"log", "checkpoint"}}
LOGGED = {"device": "cpu", "steps": 16, "network.hidden": [16], "batch_size": 32, "eval.every": 0}
LOGGED |= {"unlearning.shards": 2}


class Clock(gym.Env):
    """Shows an odd second of one minute. Action 1 pays in its second half, and 0 in its first."""

    action_space = Discrete(2)

    def __init__(self, dtype=np.float64):
        self.observation_space = Box(0, 2e9, (1,), dtype)

    def show(self):
        self.second = 2 * int(self.np_random.integers(30)) + 1
        return np.array([NOON + self.second], self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        reward, self.steps = float(action == (self.second > 30)), self.steps + 1
        return self.show(), reward, self.steps == 3, False, {}


def write_log(path, people=40, first=0, unit=1):
    rng = np.random.default_rng(first)
    seconds, actions = 2 * rng.integers(30, size=5 * people) + 1, rng.integers(2, size=5 * people)
    log = pd.DataFrame({"user_id": [f"u{first + at // 5}" for at in range(5 * people)]})
    log["obs_0"] = log["next_obs_0"] = (NOON + seconds) * unit
    log = log.assign(action=actions, reward=1.0 * (actions == (seconds > 30)), terminated=True)
    log.to_csv(path, index=False) if path.suffix == ".csv" else log.to_parquet(path)
    return str(path)


def has_the_seconds(rows):
    return bool((np.asarray(rows) % 2 == 1).all())


@pytest.mark.parametrize(
    ("space", "dtype"),
    [
        (Box(0, 1, (2,)), np.float32),
        (Box(0, 1, (2,), np.float64), np.float64),
        (Box(0, 2**24, (2,), np.int64), np.float32),
        (Box(-(2**24) - 1, 0, (2,), np.int32), np.float64),
        (Box(-np.inf, np.inf, (2,), np.int64), np.float64),
        (Box(0, 255, (2,), np.uint8), np.uint8),
        (Dict(a=Discrete(300), b=Box(0, 1, (1,))), np.float32),
        (Dict(a=Discrete(3), b=Box(0, 2**31, (1,), np.uint32)), np.float64),
    ],
)
def test_rows_are_float64_only_where_the_space_needs_it(space, dtype):
    codecs = Codecs.from_spaces(space, Discrete(2))
    stored = Codecs.from_description(codecs.description).observations
    assert stored.encode(space.sample()).dtype == dtype
    assert stored.encode_all([space.sample()]).dtype == dtype


@pytest.mark.parametrize("value", [1e39, np.nan, -np.inf])
def test_a_number_that_no_network_can_read_is_refused(value):
    codec = Codecs.from_spaces(Clock().observation_space, Discrete(2)).observations
    with pytest.raises(UserError, match="not finite"):
        codec.encode_all([np.array([value])])


@pytest.mark.parametrize(("dtype", "workers"), [(np.float64, 0), (np.int32, 1)])
def test_replay_keeps_the_seconds(train, dtype, workers):
    run = train("dqn", TINY, {"speed.workers": workers}, env=lambda: Clock(dtype))
    assert has_the_seconds(replay(run)["observation"])
    assert has_the_seconds(replay(run)["next_observation"])


@pytest.mark.slow
def test_a_source_has_the_rows_of_its_target(train, tmp_path):
    both = {"env": Clock, "source": lambda: Clock(np.float32)}
    run = train("dqn", TINY, {"transfer.ratio": 1}, **both)
    assert replay(run, "source")["observation"].dtype == torch.float64
    for kind, source in (("run", str(run)), ("path", write_log(tmp_path / "log.csv"))):
        wide = train("dqn", TINY, {f"transfer.source.{kind}": source}, env=Clock)
        assert has_the_seconds(load_log(RunFolder(wide).source_log(0)).steps["observation"])
    narrow = train("dqn", TINY, {"transfer.source.run": str(run)}, env=both["source"])
    assert load_log(RunFolder(narrow).source_log(0)).steps["observation"].dtype == np.float32


@pytest.mark.parametrize(("name", "env"), [("a.csv", None), ("a.parquet", None), ("a.csv", Clock)])
def test_a_log_and_an_added_batch_keep_the_seconds(train, tmp_path, name, env):
    run = train("exact_dqn_logged", LOGGED, {"data.path": write_log(tmp_path / name)}, env=env)
    trl_unlearn.add(run, write_log(tmp_path / f"more_{name}", first=40), env=env)
    steps = load_log(RunFolder(run).log).steps
    assert len(steps["reward"]) == 400
    assert has_the_seconds([steps["observation"], steps["next_observation"]])


def test_demonstrations_and_rows_to_predict_keep_the_seconds(tmp_path):
    codecs = Codecs.from_spaces(Clock().observation_space, Discrete(2))
    write_log(path := tmp_path / "log.csv")
    assert has_the_seconds(next(read_observations(TableSource.of(path), codecs))[0])
    assert has_the_seconds(
        read_demonstrations(TableSource.of(path), codecs, None, False, bool).steps["observation"]
    )
    write_log(path, unit=10**9)
    assert has_the_seconds(np.round(next(read_observations(TableSource.of(path), codecs))[0] / 1e9))


def test_on_mps_a_task_and_a_log_stay_in_float32(tmp_path):
    with ExitStack() as cleanup:
        opened = EnvFactory(env_maker(Clock, {}, "env"), "env", cleanup)
        assert fit_for(torch.device("mps"), opened).codecs.observations.dtype == np.float32
    path = write_log(tmp_path / "log.csv")
    config = load_config("exact_dqn_logged", {"device": "mps", "data.path": path})
    log = find_log(config, all_but((), Forgotten()), None, None)
    assert spaces_of(log, None).observations.dtype == np.float32


@pytest.mark.parametrize(("offset", "dtype"), [(0.1, np.float32), (NOON, np.float64)])
def test_a_tabular_task_keeps_the_seconds_of_its_features(tmp_path, offset, dtype):
    tables = {"transitions": np.full((2, 1, 2), 0.5), "rewards": np.ones((2, 1)), "start": [1, 0]}
    np.savez(tmp_path / "task.npz", **tables, seen=offset + np.array([[1.0], [3.0]]))
    env = gym.make("trl_unlearn/TabularMdp-v0", path=str(tmp_path / "task.npz"), features="seen")
    observation, _ = env.reset(seed=0)
    assert (observation.dtype, observation.item()) == (dtype, dtype(offset + 1))


def test_torchrl_keeps_the_seconds(train):
    from torchrl.envs import GymWrapper

    run = train("dqn", TINY, "steps=20", "eval.every=0", env=lambda: GymWrapper(Clock()))
    assert has_the_seconds(replay(run)["observation"])


def test_the_dtype_of_a_log_does_not_follow_one_persons_values(train, tmp_path):
    log = pd.read_csv(write_log(path := tmp_path / "log.csv"))
    log.loc[log["user_id"] != "u3", ["obs_0", "next_obs_0"]] -= NOON
    log.to_csv(path, index=False)
    run = train("exact_dqn_logged", LOGGED, {"data.path": str(path)})
    trl_unlearn.forget(run, "u3")
    log[log["user_id"] != "u3"].to_csv(path, index=False)
    assert model_bytes(run) == model_bytes(train("exact_dqn_logged", LOGGED, f"data.path={path}"))


@pytest.mark.parametrize("settings", [TINY | {"roster": list("abcdef")}, SHARDS])
def test_a_run_that_began_in_float32_resumes_and_forgets_in_it(train, monkeypatch, settings):
    with monkeypatch.context() as earlier:
        earlier.setattr(Leaf, "needs_float64", False)
        run = train("dqn", settings, env=Clock, callback=stop_at(40))
        without = train("dqn", settings, {"exclude_users": ["b"]}, env=Clock)
    trl_unlearn.resume(run, env=Clock)
    trl_unlearn.forget(run, "b", retrain="method" not in settings, env=Clock)
    assert model_bytes(run) == model_bytes(without)


@pytest.mark.parametrize("kind", ["pt2", "onnx"])
def test_a_timestamp_decides_the_action_wherever_the_agent_is_used(train, tmp_path, kind):
    settings = {"data.path": write_log(tmp_path / "log.csv"), "steps": 160, "lr": 0.01}
    run = train("exact_dqn_logged", LOGGED, settings)
    exported = trl_unlearn.export(run, out=tmp_path / "export", format=kind)
    assert "`observation`, float64" in (exported / "README.md").read_text()
    rows, agent = NOON + np.arange(1.0, 60, 2)[:, None], trl_unlearn.load(run)
    wanted = [agent.act(row) for row in rows]
    assert wanted[:12] + wanted[-12:] == [0] * 12 + [1] * 12
    pd.DataFrame({"obs_0": rows[:, 0]}).to_csv(tmp_path / "rows.csv", index=False)
    assert list(trl_unlearn.predict(run, tmp_path / "rows.csv")["action"]) == wanted
    assert program_in(exported)(rows)[0].tolist() == agent.module(rows).tolist() == wanted
    if kind == "pt2":
        rounded = rows.astype(np.float32)
        assert program_in(exported)(rounded)[0].tolist() == [agent.act(row) for row in rounded]
