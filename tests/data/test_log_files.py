"""Logged episodes, as people save them."""

import gzip
import json

import numpy as np
import pyarrow
import pytest
from forgetting_helpers import SETTINGS, logged_rows, write_csv
from pyarrow import parquet

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.logs import read_log

CLEAN = """user_id,episode,obs_0,action,reward,next_obs_0,terminated,truncated
007,0,0.5,1,0.25,1.5,false,false
007,0,1.5,0,1,2.5,true,false
7,0,3,2,-1,4,false,true
"""
LINES = CLEAN.splitlines(keepends=True)


def load(path, **options):
    plain = {"user_column": "user_id", "needs_users": False, "user_filter": bool, "codecs": None}
    log = read_log(TableSource.of(path), **plain | options)
    return {"users": log.users} | {name: column.tolist() for name, column in log.steps.items()}


@pytest.fixture
def read(tmp_path):
    def write_and_load(text, **options):
        (tmp_path / "log.csv").write_bytes(text.encode())
        return load(tmp_path / "log.csv", **options)

    return write_and_load


def test_a_clean_file(read):
    assert read(CLEAN) == {
        "users": ["007", "7"],
        "user": [0, 0, 1],
        "is_first": [True, False, True],
        "episode": [0, 0, 1],
        "observation": [[0.5], [1.5], [3]],
        "action": [1, 0, 2],
        "reward": [0.25, 1, -1],
        "next_observation": [[1.5], [2.5], [4]],
        "terminated": [False, True, False],
        "truncated": [False, False, True],
    }


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").upper(),
        "\ufeffExported steps\n\n" + CLEAN.replace("\n", "\r\n,,,,,,,\r\n"),
        CLEAN.replace("false", "0").replace("true", "1.0").replace(",2,", ",2.0,"),
        CLEAN.replace(",", ", ").replace("_", " "),
        "".join(LINES[at] for at in (0, 1, 3, 2)),
    ],
)
def test_files_as_people_save_them(read, text):
    assert read(text) == read(CLEAN)


def test_every_format_gives_the_same_log(tmp_path):
    rows = logged_rows()
    write_csv(tmp_path / "a.csv", rows)
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    first, *others = (load(path) for path in tmp_path.iterdir())
    assert others == [first] * 3


def test_without_ids_each_episode_is_a_person(read):
    bare = "".join(line.split(",", 2)[2] for line in LINES)
    assert (read(bare)["users"], read(bare)["user"]) == (["0", "1"], [0, 0, 1])
    with pytest.raises(UserError, match="has no column 'patient'"):
        read(bare, user_column="Patient", needs_users=True)


def test_a_missing_user_column_is_pointed_out(read, caplog):
    read(CLEAN)
    assert not caplog.text
    read(CLEAN.replace("user_id", "Kunde"))
    assert "each episode is a person" in caplog.text
    assert "if one of ['kunde'] says who" in caplog.text


def test_a_point_beside_decimal_commas_is_not_guessed_at(read):
    assert read(CLEAN.replace("-1", "1.250"))["reward"][-1] == 1.25
    with pytest.raises(UserError, match=r"line 4, column 'reward': '1\.250' .*data\.decimal="):
        read(CLEAN.replace(",", ";").replace(".", ",").replace("-1", "1.250"))


def test_a_return_does_not_span_a_missing_row(read):
    assert read(CLEAN.replace("007,0,1.5", "007,0,9"))["episode"] == [0, 1, 2]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("0.25", "", "line 2, column 'reward'"),
        ("0.25", "nan", "line 2, column 'reward': it should be a number"),
        ("0.25", '"1,250"', "data.decimal=point"),
        (",2,", ",1.5,", "line 4, column 'action': it should be a whole number"),
        (",2,", ",-1,", "line 4, column 'action'"),
        ("true,false", "maybe,false", "line 3, column 'terminated'"),
        ("\n7,", "\n,", "line 4, column 'user_id'"),
        ("007,0,1.5", "7.0,0,1.5", "has the ids '7' and '7.0'"),
        (",reward", ",pay", "needs the columns"),
        ("episode", "obs_2", "no obs_1"),
    ],
)
def test_a_bad_row_is_named(read, old, new, cause):
    with pytest.raises(UserError, match=cause):
        read(CLEAN.replace(old, new))


def test_a_log_that_does_not_fit_the_environment_is_refused(train, tmp_path):
    (tmp_path / "log.csv").write_text(CLEAN.replace(",2,", ",1,"))
    with pytest.raises(UserError, match="has 1 obs columns, and an observation has 2"):
        train(SETTINGS["logged"], {"data.path": str(tmp_path / "log.csv")})


def test_predict_gives_each_rows_action(train, tmp_path, command):
    rows = logged_rows()
    path = write_csv(tmp_path / "log.csv", rows)
    run = train(SETTINGS["logged"], {"data.path": path, "env.id": None}, "steps=480")
    agent = trl_unlearn.load(run)
    expected = [str(agent.act(np.array([row["obs_0"], row["obs_1"]]))) for row in rows]
    assert command("predict", run, path)[1].split() == ["action", *expected]
    assert set(expected) == {"0", "1"}


def test_ids_in_a_config_stay_as_they_were_typed(tmp_path):
    (tmp_path / "c.yaml").write_text("roster: [007, 7, no, 1e3, null, 2020-01-01]")
    config = load_config(tmp_path / "c.yaml", "exclude_users=[007,1_0]")
    assert config.roster == ["007", "7", "no", "1e3", None, "2020-01-01"]
    assert config.exclude_users == ["007", "1_0"]
