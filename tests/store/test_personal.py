"""No file outside private/ holds a person's row, and a model's two files stay together."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from bayes_helpers import HER_CLASS, HER_TOWN, MARKED, people, table_config
from contract_helpers import SMALL
from forgetting_helpers import SETTINGS, write_csv
from helpers import TESTS, TINY_PLANNER, contents, events, job_state, stop_at
from toys import Clinic

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core import personal
from trl_unlearn.core.state import flattened, load_state
from trl_unlearn.methods.lookup import method_of
from trl_unlearn.methods.rl.card import gate_parts
from trl_unlearn.store import model_files
from trl_unlearn.store.opening import read_whole_model
from trl_unlearn.store.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("brief_tuning")

SHOWN = np.float32([0.123456, 0.654321])


def whole(run):
    return read_whole_model(RunFolder(run))


def handed_on(run):
    return shutil.copytree(run, f"{run}-public", ignore=shutil.ignore_patterns("private"))


def public_bytes(run):
    return b"".join(held for path, held in contents(run).items() if "private" not in path.parts)


def demonstrated(train, tmp_path, name="ask_for_help_track", **options):
    rows = [{"user_id": "ann", "obs_0": SHOWN[0], "obs_1": SHOWN[1], "action": 1}]
    path = write_csv(tmp_path / "shown.csv", rows)
    return train(name, SMALL[name], {"mentor.demonstrations": path}, **options)


@pytest.mark.parametrize("is_split", [True, False])
def test_a_demonstration_and_the_map_stay_private(train, tmp_path, monkeypatch, is_split):
    if not is_split:
        monkeypatch.setattr("trl_unlearn.store.model_files.split", lambda model, _: (model, {}))
    run = demonstrated(train, tmp_path)
    assert (SHOWN.tobytes() in public_bytes(run)) != is_split
    assert (whole(run)["gate"]["observations"][0].numpy() == SHOWN).all()
    assert "mentor/map" not in events(run)
    assert "mentor/map" in events(run / "private" / "events")


def test_the_private_pictures_are_wound_back_with_the_checkpoint(train, tmp_path):
    run = demonstrated(train, tmp_path, callback=stop_at(40))
    saved = {path: held for path, held in contents(run).items() if "events" not in path.name}
    trl_unlearn.resume(run)
    for path, held in saved.items():  # As if it had been killed before its last checkpoint.
        path.write_bytes(held)
    trl_unlearn.resume(run)
    assert [step for step, _ in events(run / "private/events")["mentor/map"]] == [20, 40, 60, 80]


@pytest.mark.parametrize("kind", ["sharded", "kernel", "tabular", "hedge"])
def test_no_state_that_was_visited_is_in_the_model_file(train, kind):
    if kind == "sharded":
        run, secret = (
            train(SETTINGS[kind], {"mentor.id": "numpy:argmax"}, "mentor.regret=false"),
            ["gate.observations"],
        )
        assert Clinic.SEEN.tobytes() in RunFolder(run).model_rows.read_bytes()
        assert Clinic.SEEN.tobytes() not in public_bytes(run)
    elif kind == "hedge":
        run = train("ask_for_help_paper", SMALL["ask_for_help_paper"], "gate.enabled=false")
        secret = ["weights.claims"]
    else:
        run = train(f"rwt_{kind}_grid", TINY_PLANNER)
        parts = ["landmarks", "whitening"] if kind == "kernel" else ["states"]
        secret = [*(f"weights.bases.base.{each}" for each in parts), "weights.greedy.base.detail"]
    public, model = flattened(load_state(run / "model.safetensors")), whole(run)
    assert all(isinstance(public[name], str) and flattened(model)[name].numel() for name in secret)
    assert len(personal_contents(model)) == 1
    with pytest.raises(UserError, match=r"model_rows\.safetensors is missing.*It holds"):
        trl_unlearn.load(handed_on(run))


def test_each_command_says_what_is_missing(train, tmp_path, command):
    moved = handed_on(demonstrated(train, tmp_path))
    path = write_csv(tmp_path / "states.csv", [{"obs_0": 0.25, "obs_1": 0}])
    for arguments in (["eval", moved], ["predict", moved, path]):
        status, _, said = command(*arguments)
        assert status == 2
        assert "which its gate remembers" in said


def test_a_model_without_rows_has_one_file(train):
    run = train("dqn", SMALL["dqn"])
    assert not personal_contents(whole(run))
    assert not RunFolder(run).model_rows.exists()


def personal_contents(model):
    parts = method_of(load_config({"method": model["method"]})).personal_parts(model)
    return list(dict(parts))


def save_gated(folder, model):
    model_files.save_model(folder, model, gate_parts(model))


def gated(value):
    gate = {name: torch.full((1,), value) for name in ("observations", "actions", "metric")}
    return {"step": value, "gate": gate}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("first", range(3))
@pytest.mark.parametrize("second", range(4))
def test_two_kills_in_a_row_leave_a_model_with_its_own_rows(tmp_path, monkeypatch, first, second):
    folder, replace = RunFolder(tmp_path), Path.replace
    save_gated(folder, gated(1))
    for value, moves in ((2, first), (3, second)):
        left = iter(range(moves))

        def dying(path, target, left=left):
            if next(left, None) is None:
                raise Killed
            return replace(path, target)

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(Path, "replace", dying)
            save_gated(folder, gated(value))
        model = read_whole_model(folder)
        assert model["gate"]["observations"].item() == model["step"]
    save_gated(folder, {"step": 4})
    assert not contents(folder.private)


def test_a_reader_that_a_write_overtakes_reads_again(tmp_path, monkeypatch):
    folder, digest = RunFolder(tmp_path), model_files._digest
    save_gated(folder, gated(1))

    def overtaken(state):
        monkeypatch.undo()
        save_gated(folder, gated(2))
        return digest(state)

    monkeypatch.setattr(model_files, "_digest", overtaken)
    model = read_whole_model(folder)
    assert model["gate"]["observations"].item() == model["step"] == 2


def test_another_models_rows_and_damaged_ones_are_noticed(tmp_path):
    folder = RunFolder(tmp_path)
    save_gated(folder, gated(1))
    old = folder.model_rows.read_bytes()
    save_gated(folder, gated(2))
    new = folder.model_rows.read_bytes()
    for held, message in ((old, "belongs to another model"), (new[:-1] + b"\x01", "is damaged")):
        folder.model_rows.write_bytes(held)
        with pytest.raises(UserError, match=rf"model_rows\.safetensors {message}"):
            read_whole_model(folder)


def test_rows_that_a_kill_left_waiting_go_with_a_deletion(train):
    run = train(SETTINGS["sharded"], {"mentor.id": "numpy:argmax", "mentor.regret": False})
    shutil.copy(RunFolder(run).model_rows, model_files.waiting_rows(RunFolder(run)))
    trl_unlearn.forget(run, Clinic.MARKED)
    assert not any(Clinic.SEEN.tobytes() in held for held in contents(run).values())


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("mentored", "gate"),
        ("tabular", "table"),
        ("kernel", "landmarks"),
        ("bayes_gp", "inducing points"),
        ("bayes_no_rows", "'town'"),
        ("sharded", None),
    ],
)
def test_a_format_1_model_counts_as_holding_its_rows(name, holds):
    found = personal_contents(whole(TESTS / "stored_runs" / f"format_1_{name}"))
    assert holds in found[0] if holds else not found


def test_one_persons_category_and_class_stay_private(train, tmp_path):
    run = train(table_config(tmp_path, "tier", ("a", "town")))
    assert not any(
        text.lower().encode() in public_bytes(run).lower() for text in (HER_TOWN, HER_CLASS)
    )
    assert len(personal_contents(whole(run))) == 3
    model = trl_unlearn.load(run)
    assert model.classes[model.predict([[0, HER_TOWN]]).argmax()] == HER_CLASS
    trl_unlearn.forget(run, MARKED)
    assert not personal_contents(whole(run))
    assert trl_unlearn.load(handed_on(run)).classes == ["low", "mid", "top"]


def test_the_picture_of_a_rare_class_is_private(train, tmp_path):
    run = train(table_config(tmp_path, "tier"))
    assert "eval/predictions" not in events(run)
    assert "eval/predictions" in events(run / "private" / "events")


@pytest.mark.parametrize("more", [{}, {"unlearning.keep_rows": False}])
def test_a_category_that_a_deletion_leaves_rare_becomes_private(train, tmp_path, more):
    rows = [row | {"town": "Hull" if at < 15 else "York"} for at, row in enumerate(people())]
    config = table_config(tmp_path, features=("a", "town"), rows=rows)
    run = train(config, more)
    assert b"hull" in public_bytes(run)
    trl_unlearn.forget(run, "p0", rows=config["data"]["path"])
    assert b"hull" not in public_bytes(run)
    assert trl_unlearn.load(run).predict([[0, "Hull"]]).shape == (1,)


@pytest.mark.parametrize("cell", ["", 1])
def test_a_posterior_that_gives_away_a_row_stays_private(train, tmp_path, cell):
    rows = [row | {"flag": cell if at in (0, 3, 6) else 0} for at, row in enumerate(people())]
    config = table_config(tmp_path, "spent", ("a", "b", "flag"), rows)
    run = train(config, "data.standardise=false", "unlearning.keep_rows=false")
    assert not personal_contents(whole(run))
    trl_unlearn.forget(run, ["p1", "p2"], rows=config["data"]["path"])
    sums = whole(run)["posterior"]["precision"][-2].numpy()
    assert sums[:2] / sums[-1] == pytest.approx([rows[0]["a"], rows[0]["b"]])
    assert load_state(run / "model.safetensors")["posterior"] == personal.ELSEWHERE


def test_erased_rows_without_ids_count_as_their_owners(train, tmp_path):
    rows = [row | {"town": "Hull" if at < 18 else "York"} for at, row in enumerate(people())]
    run = train(
        table_config(tmp_path, features=("a", "town"), rows=rows), "unlearning.keep_rows=false"
    )
    cells = [{name: row[name] for name in ("a", "town", "bought")} for row in rows[:3]]
    trl_unlearn.forget(run, "p0", rows=write_csv(tmp_path / "erased.csv", cells))
    assert job_state(run)["fitted"]["tallies"]["holders"]["town"] == [5, 24]


def test_the_scale_of_a_column_that_two_people_filled_stays_private(train, tmp_path):
    rows = [row | {"income": {0: 1000, 3: 1234568}.get(at, "")} for at, row in enumerate(people())]
    run = train(table_config(tmp_path, features=("a", "income"), rows=rows))
    assert whole(run)["frame"]["encoder"]["columns"]["income"]["centre"] == 617784
    assert b"617784" not in public_bytes(run)


@pytest.mark.parametrize("has_outlier", [True, False])
def test_an_inducing_point_on_someones_row_stays_private(train, tmp_path, has_outlier):
    rows = people(300)
    if has_outlier:
        rows[0] |= {"a": 7, "b": 7}
    run = train(table_config(tmp_path, "spent", rows=rows), "model.kind=gp", "kernel.inducing=24")
    frame = whole(run)["frame"]
    codes = frame["encoder"]["columns"].values()
    points = frame["values"]["points"].numpy() / [code["factor"] for code in codes]
    nearest = np.abs(points + [code["centre"] for code in codes] - 7).max(1).min()
    assert (nearest < 0.5) == has_outlier
    public = load_state(run / "model.safetensors")["frame"]["values"]["points"]
    assert isinstance(public, str) == bool(personal_contents(whole(run))) == has_outlier
