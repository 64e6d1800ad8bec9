"""`add`: a logged run that is kept learning."""

import pytest
from forgetting_helpers import MARKED, ROSTER, SETTINGS, logged_rows, traces, write_csv
from helpers import TINY, contents, curves, model_bytes, stop_at, summary

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core.log import Log

FIRST = [user for user in ROSTER if user != MARKED]
LATER = ["ivy", MARKED, "ann", "jo", "kim", "lee", "max"]


@pytest.fixture
def files(tmp_path):
    return lambda name, people: write_csv(tmp_path / f"{name}.csv", logged_rows(people))


def snapshots(run):
    return {path.name: held for path, held in contents(run / "private" / "snapshots").items()}


@pytest.mark.parametrize("first", [FIRST, ["bob"]], ids=["full shards", "empty shards"])
@pytest.mark.slow
def test_it_trains_on_and_any_person_is_still_forgotten_exactly(first, train, files):
    run = train(SETTINGS["logged"], {"data.path": files("first", first)})
    before = snapshots(run)
    trl_unlearn.add(run, files("later", LATER), steps=50)
    assert (summary(run)["step"], summary(run)["finished"]) == (175 + 50, True)
    assert summary(run)["data"]["train"]["users"] == len({*first, *LATER})
    assert all(snapshots(run)[name] == before[name] for name in before if "_150" not in name)
    again = train(run / "config.yaml")
    assert (model_bytes(run), curves(run)) == (model_bytes(again), curves(again))

    assert traces(run) == {"id", "observation", "reward"}
    cost = trl_unlearn.forget(run, MARKED)["cost"]
    if first is FIRST:  # Their shard goes back only to where the batch came.
        assert cost["updates"] < cost["updates_to_retrain"] / 3 / 4
    assert not traces(run)
    trl_unlearn.forget(run, "ann")
    never = train(again / "config.yaml", {"exclude_users": [MARKED, "ann"]})
    assert model_bytes(run) == model_bytes(never) != model_bytes(again)
    if first is not FIRST:
        trl_unlearn.forget(run, first)
        assert model_bytes(run) == model_bytes(train(run / "config.yaml"))


def test_a_batch_that_joined_with_the_first_slices_would_differ_from_retraining(
    train, files, monkeypatch
):
    run, followed_by = train(SETTINGS["logged"], {"data.path": files("a", FIRST)}), Log.followed_by
    monkeypatch.setattr(Log, "followed_by", lambda log, batch, _joins: followed_by(log, batch, 0))
    trl_unlearn.add(run, files("later", LATER))
    assert trl_unlearn.audit(run)["refuted"]


def test_the_forgotten_stay_out_of_each_seed_and_a_stop_is_resumed(train, files, caplog):
    settings = SETTINGS["logged"], {"data.path": files("first", ROSTER), "seeds": [3, 4]}
    run = train(*settings, "env.id=null")
    trl_unlearn.forget(run, MARKED)
    trl_unlearn.add(run, files("later", LATER), callback=stop_at(0))
    assert "stay out: 1" in caplog.text
    with pytest.raises(UserError, match="`resume` it first"):
        trl_unlearn.add(run, files("third", ["ned"]))
    trl_unlearn.add(trl_unlearn.resume(run), files("third", ["ned"]))
    assert not traces(run)
    assert trl_unlearn.audit(run)["equals_retraining"]


def test_a_batch_that_cannot_be_added_changes_nothing(train, files, tmp_path, command):
    run = train(SETTINGS["logged"], {"data.path": files("first", FIRST), "env.id": None})
    before, rows = contents(run), logged_rows(LATER)
    nameless = [{name: row[name] for name in row if name != "user_id"} for row in rows]
    wider = [row | {"obs_2": 0, "next_obs_2": 0} for row in rows]
    for file, cause in (
        (files("same", FIRST), "already has 11 of the 11 episodes"),
        (files("cumulative", FIRST + LATER), "11 of the 18"),
        (write_csv(tmp_path / "float.csv", [rows[0] | {"user_id": "7.0"}]), "spell them alike"),
        (write_csv(tmp_path / "nameless.csv", nameless), "no column 'user_id'"),
        (write_csv(tmp_path / "wider.csv", wider), "3 obs columns"),
        (write_csv(tmp_path / "action.csv", [rows[0] | {"action": 2}]), "from 0 to 1"),
        (tmp_path / "absent.csv", "absent.csv"),
    ):
        status, _, error = command("add", run, file)
        assert (status, cause in error) == (2, True), error
    assert contents(run) == before
    assert command("add", run, files("same", FIRST), "--allow-repeats", "--steps", 1)[0] == 0
    with pytest.raises(UserError, match="only a logged one"):
        trl_unlearn.add(train(TINY), files("later", LATER))
