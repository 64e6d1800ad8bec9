"""Files that a Bayesian run reads after training: to predict, to score and to forget."""

import tracemalloc

import numpy as np
import pytest
from bayes_helpers import FIXED_GP, HER_CLASS, MARKED, people, table_config
from forgetting_helpers import write_csv
from helpers import model_bytes

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.bayes import models
from trl_unlearn.data import features

KEYS = ['data.decimal={"Income": comma}', "data.day_first=false"]


def written():
    """Only the marked person's cells show that the month comes first, and a point groups digits."""
    return [
        {
            "user_id": row["user_id"],
            "joined": "2/13/24" if row["user_id"] == MARKED else f"{at % 5 + 1}/{at % 7 + 6}/24",
            "income": "1.234,5 €"
            if row["user_id"] == MARKED
            else f"{at * 50 + 50:_} €".replace("_", "."),
            "spent": row["spent"],
        }
        for at, row in enumerate(people())
    ]


def test_forgetting_whoever_settled_a_column_equals_training_without_them(train, tmp_path):
    rows, columns = written(), ("joined", "income")
    run = train(table_config(tmp_path, "spent", columns, rows))
    trl_unlearn.forget(run, MARKED)
    others = table_config(tmp_path, "spent", columns, [r for r in rows if r["user_id"] != MARKED])
    with pytest.raises(UserError, match=r"data\.day_first"):
        train(others)
    assert model_bytes(run) == model_bytes(train(others, KEYS))
    asked = write_csv(tmp_path / "new.csv", [{"joined": "1/6/24", "income": "2.000 €"}])
    plain = trl_unlearn.load(run).predict([{"joined": "2024-01-06", "income": 2000}])
    assert trl_unlearn.predict(run, asked)["mean"] == plain.tolist()


def test_erased_rows_are_read_as_they_were_in_training(train, tmp_path):
    rows = written()
    run = train(
        table_config(tmp_path, "spent", ("joined", "income"), rows), "unlearning.keep_rows=false"
    )
    for user in (MARKED, "p20"):
        theirs = write_csv(tmp_path / "theirs.csv", [r for r in rows if r["user_id"] == user])
        assert trl_unlearn.eval(run, data=theirs)["rows"] == 3
        before = model_bytes(run)
        trl_unlearn.forget(run, rows=theirs)
        assert model_bytes(run) != before


def test_held_out_labels_that_training_never_saw_stop_the_command(command, train, tmp_path):
    config = table_config(tmp_path)
    rows = [{"user_id": "q", "a": 3, "b": 0, "bought": each} for each in ("YES", "no.", "", "no.")]
    test = write_csv(tmp_path / "test.csv", rows)
    with pytest.raises(UserError, match=r"never saw, in 2 of its rows: 'no\.'.* 'no', 'yes'"):
        trl_unlearn.train(config, {"data.test_path": test}, out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    status, _, errors = command("eval", train(config), "--data", test)
    assert (status, "'no.'" in errors) == (2, True)


@pytest.mark.parametrize("keep_rows", [True, False])
def test_the_last_person_of_a_held_out_class_can_be_forgotten(train, tmp_path, keep_rows):
    rows = [{"user_id": "q", "a": 3, "b": 0, "tier": each} for each in ("top", HER_CLASS)]
    more = {
        "data.test_path": write_csv(tmp_path / "test.csv", rows),
        "unlearning.keep_rows": keep_rows,
    }
    run = train(table_config(tmp_path, "tier"), more)
    hers = write_csv(tmp_path / "hers.csv", [row for row in people() if row["user_id"] == MARKED])
    trl_unlearn.forget(run, rows=hers)
    without = train(table_config(tmp_path, "tier"), more, {"exclude_users": [MARKED]})
    assert [trl_unlearn.eval(each)["accuracy"] for each in (run, without)] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("target", "more"),
    [("tier", {}), ("bought", {"model.posterior": "flow", "steps": 3}), ("spent", FIXED_GP)],
)
def test_chunks_give_the_results_of_one_pass(train, tmp_path, monkeypatch, caplog, target, more):
    run, rows = train(table_config(tmp_path, target), more), people(seed=1)
    rows[50]["a"] = rows[80]["a"] = ""
    asked = write_csv(tmp_path / "new.csv", rows)
    whole, scores = trl_unlearn.predict(run, asked), trl_unlearn.eval(run, data=asked)
    monkeypatch.setattr(features, "ROWS_PER_CHUNK", 25)
    monkeypatch.setattr(models, "INPUTS_PER_CHUNK", 64 * 7)
    caplog.clear()
    for name, column in trl_unlearn.predict(run, asked).items():
        assert column == pytest.approx(whole[name])
    assert caplog.text.count("missing cells") == 1
    assert trl_unlearn.eval(run, data=asked)["runs"][0] == pytest.approx(scores["runs"][0])


def test_the_memory_of_eval_does_not_grow_with_the_file(train, tmp_path, monkeypatch):
    run, peaks = train(table_config(tmp_path, "spent")), []
    monkeypatch.setattr(features, "ROWS_PER_CHUNK", 500)
    for copies in (10, 10, 160):
        asked = write_csv(tmp_path / "new.csv", people() * copies)
        tracemalloc.start()
        assert np.isfinite(trl_unlearn.eval(run, data=asked)["rmse"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]
