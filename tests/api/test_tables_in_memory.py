"""Runs on tables in memory, and on several files, equal those on one file, and can forget."""

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
from forgetting_helpers import SETTINGS, logged_rows

import trl_unlearn
from trl_unlearn.core.errors import UserError

LOGGED = SETTINGS["logged"] | {"env.id": None}
BAYES = {"method": "bayes", "device": "cpu", "steps": 20, "data.target": "paid"}


def customers(rows=40):
    sizes = np.random.default_rng(0).integers(1, 99, rows)
    people = [f"person{number}" for number in range(rows)]
    return pandas.DataFrame({"user_id": people, "size": sizes, "paid": 2 * sizes + sizes % 7})


def stop_at_once(_report):
    return False


def files_with(run, text):
    return [
        each for each in run.rglob("*") if each.is_file() and text.encode() in each.read_bytes()
    ]


def test_a_logged_run_resumes_grows_and_forgets_without_its_table(train, tmp_path):
    frame = pandas.DataFrame(logged_rows())
    frame.to_csv(tmp_path / "log.csv", index=False)
    gone = frame["user_id"][0]
    batch = frame[frame["user_id"] == gone].assign(user_id="newcomer")
    run = trl_unlearn.resume(train(LOGGED, data=frame, callback=stop_at_once))
    trl_unlearn.forget(trl_unlearn.add(run, pyarrow.table(batch), steps=10), gone)

    batch.to_csv(tmp_path / "batch.csv", index=False)
    without = train(LOGGED, {"data.path": tmp_path / "log.csv", "exclude_users": [gone]})
    trl_unlearn.add(without, tmp_path / "batch.csv", steps=10)
    seen = frame[["obs_0", "obs_1"]].to_numpy()
    ours, theirs = (trl_unlearn.load(each) for each in (run, without))
    assert all(np.array_equal(ours.q_values(row), theirs.q_values(row)) for row in seen[:9])
    assert trl_unlearn.predict(run, frame) == trl_unlearn.predict(run, tmp_path / "log.csv")


def test_each_row_and_column_of_a_table_keeps_its_place_in_a_prediction(train):
    frame = customers().assign(rank=range(40))
    model = trl_unlearn.load(run := train(BAYES, data=frame))
    asked = pyarrow.table({"rank": [3, None, 5], "size": [70, None, 20]})
    expected = model.predict(asked.to_pylist()).tolist()
    assert trl_unlearn.predict(run, asked)["mean"] == model.predict(asked).tolist() == expected


def test_a_bayesian_run_evaluates_forgets_and_is_audited(train, tmp_path):
    frame, held_out = customers(), customers(50)[40:]
    test_data = datasets.Dataset.from_pandas(held_out)
    run = train(BAYES, data=frame.set_index("user_id"), test_data=test_data)
    held_out.to_csv(tmp_path / "test.csv", index=False)
    scores = trl_unlearn.eval(run)
    assert scores == trl_unlearn.eval(run, data=held_out)
    assert scores == trl_unlearn.eval(run, data=tmp_path / "test.csv")
    assert files_with(run, "person17")
    trl_unlearn.forget(run, rows=frame[17:18])
    assert not files_with(run, "person17")
    assert not trl_unlearn.audit(run, data=frame)["refuted"]
    assert not trl_unlearn.audit(run)["refuted"]


def test_a_run_that_keeps_no_rows_asks_for_its_table_again(train):
    run = train(BAYES, "unlearning.keep_rows=false", data=customers(), callback=stop_at_once)
    with pytest.raises(UserError, match="with `data=`"):
        trl_unlearn.resume(run)
    with pytest.raises(UserError, match="has changed"):
        trl_unlearn.resume(run, data=customers(30))
    assert (
        trl_unlearn.eval(trl_unlearn.resume(run, data=customers()), data=customers())["rows"] == 40
    )


def test_row_numbers_run_on_across_files_without_a_header(train, tmp_path, command):
    frame = customers().drop(columns="user_id")
    for name, part in (("a.csv", frame[:25]), ("b.csv", frame[25:]), ("new.txt", frame[["size"]])):
        part.to_csv(tmp_path / name, index=False, header=False)
    keys = "data.path=[a.csv,b.csv]", "data.column_names=[size,paid]", "data.user_column=null"
    run = train(BAYES, keys)
    trl_unlearn.forget(run, 30, by_row=True, method="retrain")
    expected = trl_unlearn.predict(train(BAYES, data=frame.drop(30)), frame)["mean"]
    for arguments in (["a.csv", "b.csv"], ["new.txt", "--column-names", "size"]):
        lines = command("predict", run, *arguments)[1].split()[1:]
        assert [float(line.split(",")[0]) for line in lines] == pytest.approx(expected, rel=1e-9)


def test_a_listed_path_that_names_a_forgotten_person_is_removed(train, tmp_path):
    frame, paths = customers(), [tmp_path / "rest.csv", tmp_path / "person39.csv"]
    frame[:39].to_csv(paths[0], index=False)
    frame[39:].to_csv(paths[1], index=False)
    trl_unlearn.forget(run := train(BAYES, {"data.path": paths}), "person39")
    assert not files_with(run, "person39")
