"""Placeholders for lost readings in a log: named, and in the reward never guessed at."""

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, contents, model_bytes, stop_at

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.logs import read_log
from trl_unlearn.data.placeholders import PlaceholderCheck
from trl_unlearn.data.stored import load_log
from trl_unlearn.store.run_folder import RunFolder

LOGGED = {"device": "cpu", "steps": 16, "network.hidden": [16], "batch_size": 16, "eval.every": 0}
LOGGED |= {"method": "logged", "unlearning.shards": 2, "dqn.warmup": 0}


def write_log(path, first=0, **cells):
    """Twenty people with an episode of four steps each. `cells` is `column=(rows, value)`."""
    rng = np.random.default_rng(first)
    log = pd.DataFrame({"user_id": [f"u{first + at // 4}" for at in range(80)]})
    seen = rng.normal(size=(81, 4)).round(3)
    for at in range(4):
        log[f"obs_{at}"], log[f"next_obs_{at}"] = seen[:-1, at], seen[1:, at]
    log["action"], log["reward"] = rng.integers(2, size=80), rng.integers(2, size=80) * 1.0
    log["terminated"] = log.index % 4 == 3
    for column, (rows, value) in cells.items():
        log.loc[rows, column] = value
    log.to_csv(path, index=False)
    return path


def read(path, lost=None):
    check = PlaceholderCheck("key={}", bool)
    given = {"user_column": "user_id", "user_filter": bool, "codecs": None}
    return read_log(TableSource.of(path), **given, lost_rewards=lost, check=check)


def test_cells_are_named_once_and_only_at_the_terminal(train, tmp_path, caplog):
    path = write_log(tmp_path / "log.csv", obs_2=([0, 9, 10, 30], -9999))
    run = train(LOGGED, {"data.path": str(path)}, callback=stop_at(8))
    (message,) = [each for each in caplog.messages if "placeholders for" in each]
    assert "column 'obs_2' is -9999 in 4 rows (line 2; line 11; line 12; ...)" in message
    caplog.clear()
    trl_unlearn.resume(run)
    trl_unlearn.forget(run, "u7")
    assert "-9999" not in caplog.text
    assert not any(b"obs_2" in held for held in contents(run).values())
    trl_unlearn.add(run, write_log(tmp_path / "more.csv", 20, next_obs_0=([5], 123456)))
    (message,) = [each for each in caplog.messages if "placeholders for" in each]
    assert message.endswith("column 'next_obs_0' is 123456 in 1 row (line 7)")


def test_a_clean_log_and_an_excluded_persons_cells_get_no_word(train, tmp_path, caplog):
    path = write_log(tmp_path / "log.csv", obs_0=([0], -9999), reward=([1], -9999))
    train(LOGGED, {"data.path": str(path), "exclude_users": ["u0"]})
    assert "placeholders for" not in caplog.text


@pytest.mark.parametrize("usual", [[0, 1], [1], np.linspace(500, 2500, 80)], ids=len)
@pytest.mark.parametrize("value", [-9999, 99999999, -9999.9])
def test_an_outlier_of_nines_in_the_reward_must_be_settled(tmp_path, usual, value):
    rewards = np.resize(usual, 80).astype(float)
    rewards[[3, 6]] = value
    path = write_log(tmp_path / "log.csv", reward=(slice(None), rewards))
    with pytest.raises(
        UserError, match=rf"in 2 rows \(line 5; line 8\).*key=\[{value}\].*key=\[\]"
    ):
        read(path)
    assert (len(read(path, [])), len(read(path, [value]))) == (80, 78)


@pytest.mark.parametrize("rewards", [[0, 1, -1000], [0, 1, -99], [0, 1, 9990], [799, 999, 1299]])
def test_other_rewards_are_real(tmp_path, rewards):
    path = write_log(tmp_path / "log.csv", reward=(slice(None), np.resize(rewards, 80)))
    assert len(read(path)) == 80


def test_no_return_spans_a_lost_step(tmp_path):
    still = {f"{name}_{at}": (slice(None), 0) for name in ("obs", "next_obs") for at in range(4)}
    log = read(write_log(tmp_path / "log.csv", reward=([1, 7], -9999), **still), [-9999])
    assert log.steps["episode"][:7].tolist() == [0, 1, 1, 2, 2, 2, 3]
    with pytest.raises(UserError, match="no steps but those whose reward is lost"):
        read(write_log(tmp_path / "log.csv", reward=(slice(None), -9999)), [-9999])


def test_lost_steps_are_left_out_and_deletion_stays_exact(train, tmp_path):
    path = write_log(tmp_path / "log.csv", reward=([0, 1, 2, 3, 9, 50], -9999))
    with pytest.raises(UserError, match=r"data.lost_rewards=\[-9999\]"):
        train(LOGGED, {"data.path": str(path)})
    assert list(tmp_path.iterdir()) == [path]
    settings = LOGGED | {"data.path": str(path), "data.lost_rewards": [-9999]}
    run = train(settings)
    assert load_log(RunFolder(run).log).steps["reward"].min() == 0
    # Every step of u0 is lost, and they can still be forgotten.
    assert [trl_unlearn.forget(run, user)["forgotten"] for user in ("u2", "u0")] == [1, 1]
    assert "u0" not in load_log(RunFolder(run).log).users
    assert model_bytes(run) == model_bytes(train(settings, "exclude_users=[u0,u2]"))


def test_a_source_has_a_key_of_its_own(train, tmp_path):
    path = write_log(tmp_path / "log.csv", reward=([5], 999))
    settings = TINY | {"steps": 20, "transfer.source.path": str(path)}
    with pytest.raises(UserError, match=r"transfer.source.lost_rewards=\[999\]"):
        train("dqn", settings)
    run = train("dqn", settings, "transfer.source.lost_rewards=[999]")
    assert len(load_log(RunFolder(run).source_log(0))) == 79


@pytest.mark.parametrize(("lost", "rows"), [([], 160), ([-9999], 159)])
def test_an_added_batch_is_settled_by_itself(train, tmp_path, lost, rows):
    run = train(LOGGED, {"data.path": str(write_log(tmp_path / "log.csv"))})
    batch = write_log(tmp_path / "more.csv", 20, reward=([5], -9999))
    with pytest.raises(UserError, match=r"--lost-rewards=\[-9999\]"):
        trl_unlearn.add(run, batch)
    trl_unlearn.add(run, batch, lost_rewards=lost)
    assert len(load_log(RunFolder(run).log)) == rows
    assert model_bytes(run) == model_bytes(train(run / "config.yaml"))


def test_a_run_from_before_the_key_takes_any_batch(train, tmp_path, caplog):
    run = train(LOGGED, {"data.path": str(write_log(tmp_path / "log.csv"))}, "data.lost_rewards=[]")
    config = (run / "config.yaml").read_text()
    assert "  lost_rewards: []\n" in config
    (run / "config.yaml").write_text(config.replace("  lost_rewards: []\n", ""))
    trl_unlearn.add(run, write_log(tmp_path / "more.csv", 20, reward=([5], -9999)))
    assert "taken to be real: column 'reward' is -9999 in 1 row" in caplog.text
