"""Agents that learn from a log's own columns: deletion, `add`, acting, export and sources."""

import json
import re

import numpy as np
import pyarrow as pa
import pytest
import torch
from contract_helpers import differences
from export_helpers import program_in
from forgetting_helpers import SETTINGS, logged_rows, write_csv
from helpers import contents, model_bytes
from toys import Clinic

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.data.named_log import NamedLog
from trl_unlearn.data.stored import load_log
from trl_unlearn.methods.sharded import unlearn
from trl_unlearn.methods.sharded.partition import Sharding
from trl_unlearn.store.opening import read_whole_model
from trl_unlearn.store.run_folder import RunFolder

PEOPLE, ODD = [f"p{at}" for at in range(12)], "zoe-7f3a"
BEST = {"Leeds": "raise", "York": "lower", "Hull": "keep"}
COLUMNS = {"action": "change", "reward": "clear", "time": "week"}
SHORT = SETTINGS["logged"] | {
    "env.id": None,
    "steps": 24,
    "unlearning.snapshot_every": 8,
    "data": {"user_column": "patient", "columns": COLUMNS},
}
LEARNS = {"steps": 160, "unlearning.snapshot_every": 40, "lr": 2e-2, "batch_size": 32, "gamma": 0}


def visits(people=PEOPLE, weeks=range(6), **fixed):
    """Each town has one action that pays. A person's rows do not depend on who else is there."""
    rows = []
    for person in people:
        for week in weeks:
            rng = np.random.default_rng([week, *person.encode()])
            town, change = rng.choice([*BEST]), rng.choice([*BEST.values()])
            cells = {"age": int(rng.integers(20, 70)), "town": str(town), "score": week % 4}
            outcome = {"change": str(change), "clear": int(change == BEST[town])}
            rows.append({"patient": person, "week": week} | cells | outcome | fixed)
    return rows


@pytest.fixture
def file(tmp_path):
    return lambda rows, name="log": write_csv(tmp_path / f"{name}.csv", rows)


@pytest.fixture
def fit(train, file):
    return lambda rows, *settings: train(SHORT, {"data.path": file(rows)}, *settings)


def stored_actions(run):
    return read_whole_model(RunFolder(run))["columns"]["actions"]


@pytest.mark.parametrize(
    ("theirs", "rewound"),
    [({}, 1), ({"town": "Quenby"}, 3), ({"change": "quench"}, 3), ({"age": ""}, 3)],
    ids=["nothing of their own", "a category", "an action", "a gap"],
)
def test_forgetting_equals_a_file_without_them(theirs, rewound, fit):
    run = fit(visits([ODD], **theirs) + visits(), "data.history=2")
    assert trl_unlearn.forget(run, ODD)["cost"]["shards_rewound"] == rewound
    assert differences(run, fit(visits()[::-1], "data.history=2")) == []
    assert not any(re.search(b"[Qq]uen|zoe-7f3a", held) for held in contents(run).values())


def test_a_column_is_numbers_again_without_the_only_person_with_words(fit, monkeypatch):
    rows = visits([ODD], range(90), score="high") + visits()
    run, wrong, fresh = fit(rows), fit(rows), fit(visits())
    trl_unlearn.forget(run, ODD)
    assert differences(run, fresh) == []
    monkeypatch.setattr(NamedLog, "_settled", lambda log: log)
    trl_unlearn.forget(wrong, ODD)
    assert any("model" in name for name in differences(wrong, fresh))


def test_without_the_only_person_with_words_cells_are_read_as_they_were_written(fit, file):
    written = {
        "seen": ["2024-01-01", "2024-03-01T09:30:00.25+01:00"],
        "rate": ["1,250", "2,375"],  # Only another column shows what this comma is.
        "paid": ["12.000", "950", "1.250,5"],
        "size": ["1,2340", "950"],
        "mass": ["12 kg", "14 kg"],
    }

    def rows(people, **own):
        return [
            row | {name: each[row["week"] % len(each)] for name, each in (written | own).items()}
            for row in visits(people)
        ]

    def trained(first):
        source = {"path": file(rows(["q1", "q2"], paid=["3.000"]), "source")}
        source |= {"user_column": "patient"}
        added = [{"path": file(rows(["r1"], mass=["13"], paid=["2.000"]), "batch"), "step": 16}]
        return fit(first + rows(PEOPLE), {"transfer.source": source, "data.added": added})

    run = trained(visits([ODD], range(90), **dict.fromkeys(written, "unknown")))
    trl_unlearn.forget(run, ODD)
    assert set(load_log(RunFolder(run).log).cells()["paid"]) == {950, 1250.5, 2000, 12000}
    assert differences(run, trained([])) == []


def test_a_receipt_says_that_a_convention_outlives_whoever_settled_it(fit):
    rows = [row | {"score": f"{row['age']}.000"} for row in visits()]
    run = fit(visits([ODD], score="1.200.000") + rows)
    assert "decimal marks and order of day and month" in trl_unlearn.forget(run, ODD)["relative_to"]
    assert differences(run, fit(rows, "data.decimal=comma"), ["^(?!model.*shards)"]) == []


def test_a_sources_own_key_outranks_how_the_log_was_written(fit, file):
    source = {"path": file(visits(["q1"], score="1.250", age="12 kg"), "source")}
    source |= {"user_column": "patient", "decimal": "point"}
    run = fit(visits(score="3,5", age=""), {"transfer.source": source})
    cells = load_log(RunFolder(run).source_log(0)).cells()
    assert (set(cells["score"]), set(cells["age"])) == ({1.25}, {12})


def test_keeping_shards_whose_inputs_changed_their_meaning_would_differ(fit, monkeypatch):
    # With them the score has two categories, and without them a number and a mark for its gaps.
    rows = visits([ODD], range(90), score="high") + visits(score="")
    for number, row in enumerate(rows[90::15]):
        row["score"] = number
    run, fresh = fit(rows), fit(rows[90:])
    monkeypatch.setattr(Sharding, "is_encoded_like", lambda *_: True)
    trl_unlearn.forget(run, ODD)
    assert any("model" in name for name in differences(run, fresh))


@pytest.mark.parametrize(
    ("batch", "last_row", "is_retrained"),
    [
        (visits([ODD], town="Quenby", change="quench"), "terminated", True),
        (visits([ODD]) + visits(PEOPLE[:4], [6, 7]), "terminated", True),
        (visits([ODD]) + visits(PEOPLE[:4], [6, 7]), "truncated", False),
    ],
    ids=["a new category", "ended episodes go on", "cut episodes go on"],
)
def test_add_equals_a_run_that_planned_it(batch, last_row, is_retrained, fit, file, train, caplog):
    run = fit(visits(), {"data.last_row": last_row})
    trl_unlearn.add(run, file(batch, "batch"), steps=8)
    assert ("trained again" in caplog.text) == is_retrained
    assert differences(run, again := train(run / "config.yaml")) == []
    trl_unlearn.forget(run, ODD)
    assert model_bytes(run) == model_bytes(train(again / "config.yaml", {"exclude_users": [ODD]}))
    with pytest.raises(UserError, match="a row of 'p0' at a time for which the run already has"):
        trl_unlearn.add(run, file(visits(["p0"], [5]), "repeat"))


def test_keeping_a_shard_whose_ended_episode_goes_on_would_differ(fit, file, monkeypatch):
    run = fit(visits())
    monkeypatch.setattr(unlearn, "first_other_round", lambda *_: None)
    trl_unlearn.add(run, file(visits(PEOPLE, [6]), "batch"), steps=8)
    assert trl_unlearn.audit(run)["refuted"]


def test_it_learns_and_answers_in_the_logs_words(fit, file, command, caplog):
    rows = visits(weeks=range(20))
    rows[3]["age"] = ""
    agent = trl_unlearn.load(run := fit(rows, LEARNS))
    for town, best in BEST.items():
        for age in (41, None):
            assert agent.act({"Age": age, "town": town.upper(), "score": "2", "x": [1]}) == best
    values = agent.q_values([41, "York", 2])
    assert list(values) == agent.actions == ["keep", "lower", "raise"]
    assert values["lower"] == max(values.values())
    assert agent.act({"age": 41, "town": "York", "score": 2}, action_mask=[1, 0, 1]) != "lower"

    expected = [agent.act(row) for row in rows]
    assert command("predict", run, file(rows))[1].split() == ["action", *expected]
    assert agent.module({name: [row[name] for row in rows] for name in rows[0]}) == expected
    turned = pa.Table.from_pylist(rows[4:]).select(agent.features[::-1])
    assert [agent.act(turned[:1]), *agent.module(turned[1:])] == expected[4:]
    gaps = [rows[0], dict.fromkeys(rows[0]), rows[1]]
    assert trl_unlearn.predict(run, pa.Table.from_pylist(gaps))["action"] == [*map(agent.act, gaps)]
    assert trl_unlearn.predict(run, file(gaps))["action"] == expected[:2]
    assert "line 3: empty rows get no line in the result" in caplog.text
    assert agent.act({"age": 41, "town": "Ely", "score": None}) in agent.actions
    assert "categories that the model does not know, such as 'Ely'" in caplog.text
    with pytest.raises(UserError, match="lacks town, score"):
        agent.act({"age": 41})


def test_later_rows_are_read_as_the_log_was_written(fit, file):
    def written(rows, doses):
        return [
            row
            | {"week": f"{row['week'] + 10}/01/2024", "age": f"{row['age']} kg"}
            | {"score": doses[row["week"] % len(doses)], "seen": f"{row['week'] + 10}/02/2024"}
            for row in rows
        ]

    run = fit(written(visits(), ["none", "none", "10 mg"]))
    # Alone, these dates would be ambiguous, and these doses numbers.
    trl_unlearn.add(run, file(written(visits([ODD], [0, 1]), ["10 mg"]), "batch"), steps=8)
    log = load_log(RunFolder(run).log)
    assert (set(log.cells()["score"]), log.steps["time"][-1]) == ({"none", "10 mg"}, 19733)
    agent, row = trl_unlearn.load(run), {"age": "41 kg", "town": "York", "score": "none"}
    plain = row | {"age": 41, "seen": "2024-02-11"}
    assert agent.q_values(row | {"seen": "11/02/2024"}) == agent.q_values(plain)
    with pytest.raises(UserError, match="has unit lb, and the model's column unit kg"):
        agent.act(plain | {"age": "90 lb"})


def test_a_gap_reads_as_the_mean_in_any_units(fit):
    def values(unit):
        rows = [
            row | {"age": "" if row["week"] == 2 else row["age"] * unit + unit} for row in visits()
        ]
        row = {"age": None, "town": "York", "score": 1}
        return list(trl_unlearn.load(fit(rows)).q_values(row).values())

    np.testing.assert_allclose(values(1), values(1000), atol=1e-4)


@pytest.mark.parametrize("format", ["pt2", "onnx"])
def test_history_in_predict_act_and_the_export(format, fit, file, monkeypatch):
    doses = {"keep": 10, "lower": -5, "raise": 50} if format == "onnx" else {}
    rows = [row | {"change": doses.get(row["change"], row["change"])} for row in visits()]
    rows[7]["age"] = None
    agent = trl_unlearn.load(run := fit(rows, "data.history=2", "lr=0.02"))
    pairs = [[rows[at - bool(row["week"])], row] for at, row in enumerate(rows)]
    expected = [agent.act(rows[at - row["week"] : at + 1]) for at, row in enumerate(rows)]
    assert expected != [agent.act(row) for row in rows]
    assert trl_unlearn.predict(run, file(rows[::-1]))["action"] == expected[::-1]
    batch = {name: [[row[name] for row in pair] for pair in pairs] for name in agent.features}
    assert list(agent.module(batch)) == expected

    exported = trl_unlearn.export(run, format=format)
    listed = json.loads((exported / "columns.json").read_text())
    towns = listed["columns"][1]["categories"]
    cells = {name: np.array(batch[name], float) for name in ("age", "score")}
    places = np.array([[towns.index(each.lower()) for each in pair] for pair in batch["town"]])
    (actions,) = program_in(exported)(
        {"age": cells["age"], "town": places, "score": cells["score"]}
    )
    assert [each if doses else listed["actions"][each] for each in actions.tolist()] == expected
    monkeypatch.chdir(exported)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (exported / "README.md").read_text(), re.S)[1], names)  # noqa: S102
    assert (names["action"] if doses else names["words"])[0] in agent.actions


def test_rare_values_are_personal_data(fit):
    run = fit(visits([ODD], town="Quenby", change="quench") + visits())
    public = (held for path, held in contents(run).items() if "private" not in path.parts)
    assert not any(re.search(b"[Qq]uen", held) for held in public)
    with pytest.raises(UserError, match=r"values of the column 'town' .*; actions that may"):
        trl_unlearn.export(run)
    trl_unlearn.forget(run, ODD)
    assert (trl_unlearn.export(run) / "policy.pt2").exists()


def test_free_text_is_exported_with_the_package(fit, file):
    rows = [row | {"note": f"seen {row['patient']} in week{row['week']}"} for row in visits()]
    exported = trl_unlearn.export(run := fit(rows))
    assert trl_unlearn.load(exported).q_values(rows[0]) == trl_unlearn.load(run).q_values(rows[0])
    assert trl_unlearn.predict(exported, file(rows)) == trl_unlearn.predict(run, file(rows))


def renamed(rows):
    """The Clinic's steps as a real log has them, with words for actions and no next observation."""
    return [
        {"who": row["user_id"], "visit": row["episode"], "y": row["obs_1"], "x": row["obs_0"]}
        | {"did": ["wait", "go"][row["action"]], "pay": row["reward"]}
        for row in rows
    ]


CLINIC = {"observation": ["x", "y"], "action": "did", "reward": "pay", "episode": "visit"}
IN_CLINIC = {"user_column": "who", "columns": CLINIC | {"actions": ["wait", "go"]}}


def test_columns_map_onto_an_environment(train, file):
    rows = logged_rows(sorted(PEOPLE[:9]))
    settings = SETTINGS["logged"], {"steps": 24, "unlearning.snapshot_every": 8}
    numbered = train(*settings, {"data.path": file(rows)})
    run = train(*settings, {"data": IN_CLINIC | {"path": file(renamed(rows))}})
    agent, seen = trl_unlearn.load(run), np.array([0.2, 0.7], np.float32)
    assert agent.q_values(seen).tolist() == trl_unlearn.load(numbered).q_values(seen).tolist()
    assert agent.act({"y": 0.7, "x": 0.2}) == ["wait", "go"][agent.act(seen)]
    assert agent.module(torch.from_numpy(seen[None])).item() == agent.act(seen)
    with pytest.raises(UserError, match=r"not among the actions 0, 1; data.columns.actions"):
        train(*settings, {"data": IN_CLINIC | {"path": file(renamed(rows)), "columns": CLINIC}})


def test_words_in_no_stated_order_do_not_play_in_an_environment(train, file):
    data = IN_CLINIC | {"path": file(renamed(logged_rows()))}
    settings = SETTINGS["logged"], {"env.id": None, "steps": 24, "unlearning.snapshot_every": 8}
    assert trl_unlearn.eval(train(*settings, {"data": data}), env=Clinic, episodes=2)["runs"]
    with pytest.raises(UserError, match="lists the actions in order"):
        trl_unlearn.eval(train(*settings, {"data": data | {"columns": CLINIC}}), env=Clinic)


def test_a_named_source_and_demonstrations_in_an_environment(train, file):
    rows = logged_rows(sorted(PEOPLE[:9]))
    path, online = file(renamed(rows)), {"env.id": "toys:Clinic", "steps": 20, "eval.every": 0}
    run = train("dqn", online, {"transfer.source": IN_CLINIC | {"path": path}})
    shown = {"mentor": IN_CLINIC | {"demonstrations": path}}
    mentored = train("dqn", online, shown, mentor=lambda _: 0)
    for log in map(load_log, (RunFolder(run).source_log(0), RunFolder(mentored).demonstrations)):
        assert log.steps["observation"].tolist() == [[row["obs_0"], row["obs_1"]] for row in rows]
        assert log.steps["action"].tolist() == [row["action"] for row in rows]


def test_a_source_shares_the_logs_categories_and_is_forgotten_from(fit, file):
    def with_source(rows):
        own = [{name.replace("town", "city"): cell for name, cell in row.items()} for row in rows]
        columns = {"observation": ["age", "city", "score"]}
        source = {"path": file(own, "source"), "user_column": "patient", "columns": columns}
        return fit(visits(), {"transfer.source": source})

    others = visits(["q1", "q2", "q3", "p1"], range(9, 14))
    run = with_source(visits([ODD], town="Quenby", change="quench") + others)
    assert "quench" in stored_actions(run)
    trl_unlearn.forget(run, ODD)
    assert differences(run, with_source(others)) == []


def test_a_run_lends_its_named_rows(fit):
    lender = {"transfer.source.run": str(fit(visits(["q1", "q2"], change="quench")))}
    assert "quench" in stored_actions(fit(visits(), lender))
    with pytest.raises(UserError, match="features or actions are not the same"):
        fit(visits(), lender, "data.ignore=[age]")
