"""A run knows its exports, and none of an old model appears after a receipt."""

import datetime
import multiprocessing
import os
import re
import shutil
import threading

import pytest
import torch
from export_helpers import same_answers
from helpers import TESTS, TINY, contents

import trl_unlearn
from trl_unlearn import UserError, export
from trl_unlearn.core.stored import file_hash
from trl_unlearn.exporting.writing import ExportTarget
from trl_unlearn.store import export_records
from trl_unlearn.store.export_records import exports_to_recall
from trl_unlearn.store.run_folder import RunFolder


def stored(name, tmp_path):
    return shutil.copytree(TESTS / "stored_runs" / f"format_1_{name}", tmp_path / name)


def listed(run):
    return {each["path"]: each["present"] for each in exports_to_recall(RunFolder(run))}


@pytest.fixture
def run(train):
    settings = {"method": "sharded", "unlearning.shards": 2, "env.id": "toys:Clinic"}
    return train(TINY, settings, {"roster": ["ann", "bob", "cy", "di"], "eval.every": 0})


def test_the_exports_of_every_seed_are_listed_wherever_they_have_gone(tmp_path):
    run = stored("rwt_dqn", tmp_path / "home")
    first, second = export(run / "seed_0"), export(run / "seed_1", out=tmp_path / "far" / "b")
    assert listed(run) == {str(first): True, str(second): True}
    for each in exports_to_recall(RunFolder(run)):
        assert datetime.datetime.fromisoformat(each["date"]).tzinfo == datetime.UTC
    renamed = first.rename(first.with_name("renamed"))
    shutil.rmtree(second)
    assert listed(run) == {str(renamed): True, str(second): False}
    moved = (tmp_path / "home").rename(tmp_path / "moved")
    assert listed(moved / run.name) == {str(moved / "renamed"): True, str(second): False}


def test_a_newer_export_replaces_an_older_once_a_receipt_has_named_that(run, tmp_path):
    def again():
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        export(run, out=tmp_path / "out")
        (entry,) = exports_to_recall(RunFolder(run))
        return len(entry.get("earlier", ()))

    assert (again(), again()) == (0, 1)
    hashes = [file_hash(path) for path in (run / "model.safetensors", tmp_path / "out/policy.pt2")]
    trl_unlearn.forget(run, "ann")
    assert again() == 0
    records = "".join(path.read_text() for path in RunFolder(run).exports.iterdir())
    assert not any(each[:16] in records for each in hashes)


def test_a_receipt_lists_an_export_and_the_run_keeps_no_id_of_its_path(run, tmp_path):
    exported = export(run, out=tmp_path / "for ann" / "[1]" / "ann.v2")
    for user in ("ann", "bob"):
        (entry,) = trl_unlearn.forget(run, user)["exports_to_recall"]
        assert (entry["path"], entry["present"]) == (str(exported), True)
        assert not [path for path, held in contents(run).items() if re.search(rb"\bann\b", held)]


def test_no_export_lands_in_a_run_or_a_sweep(tmp_path):
    (tmp_path / "sweep.json").write_text("{}")  # Another tool's.
    run = stored("rwt_dqn", tmp_path / "grid").rename(tmp_path / "grid" / "run_0")
    (tmp_path / "grid" / "sweep.json").write_text("{}")
    other = stored("logged", tmp_path)
    (tmp_path / "link").symlink_to(other)
    for out in (
        run / "seed_0/x",
        run / "x/y",
        tmp_path / "grid/x",
        other / "x",
        tmp_path / "link/x",
    ):
        with pytest.raises(UserError, match="outside every run and sweep"):
            export(run / "seed_0", out=out)
        assert not out.exists()
    assert export(run / "seed_0") == tmp_path / "grid-run_0-seed_0-export"
    assert len(listed(run)) == 1


def test_exports_from_before_there_were_records_are_found(tmp_path):
    run = stored("rwt_dqn", tmp_path)
    places = run / "seed_0-export", run / "mine" / "deep", tmp_path / "rwt_dqn-seed_1-export"
    for place in (*places, tmp_path / "other-export"):
        place.mkdir(parents=True)
        (place / "README.md").write_text("# Agent\n\nExported by trl_unlearn 0.3.0 with torch 2.")
    (run / "README.md").write_text("My notes.")
    assert listed(run) == dict.fromkeys(map(str, places), True)


def test_a_killed_export_is_listed_and_one_that_failed_is_not(tmp_path, monkeypatch):
    run = stored("logged", tmp_path)
    with monkeypatch.context() as broken:
        broken.setattr(ExportTarget, "write_program", None)
        with pytest.raises(TypeError):
            export(run)
    assert not listed(run)
    monkeypatch.setattr(ExportTarget, "write_program", lambda *_: os._exit(9))
    (process := multiprocessing.get_context("fork").Process(target=export, args=[run])).start()
    process.join()
    assert process.exitcode == 9
    assert listed(run) == {str(tmp_path / ".logged-export.partial"): True}


def test_an_export_that_a_deletion_overtakes_has_the_new_model(run, monkeypatch):
    save = torch.export.save

    def forgetting_first(*arguments):
        trl_unlearn.forget(run, "ann")
        save(*arguments)

    monkeypatch.setattr(torch.export, "save", forgetting_first)
    same_answers(run, exported := export(run))
    assert "Deletions so far: 1" in (exported / "README.md").read_text()
    assert listed(run) == {str(exported): True}


def test_an_export_goes_on_beside_training_and_stops_for_a_deletion(run, tmp_path, monkeypatch):
    monkeypatch.setattr(export_records, "WAIT_SECONDS", 0.05)
    with (folder := RunFolder(run)).locked():
        export(run, out=tmp_path / "training")
        folder.staging.mkdir()
        with pytest.raises(UserError, match="another process"):
            export(run, out=tmp_path / "forgetting")
    export(run, out=tmp_path / "killed")
    assert listed(run) == {str(tmp_path / name): True for name in ("training", "killed")}


def test_a_receipt_waits_for_an_export_that_is_taking_its_place(run, monkeypatch):
    replace, seen = type(run).replace, []
    lister = threading.Thread(target=lambda: seen.append(listed(run)))

    def slowly(self, target):
        if target.name.endswith("-export"):
            lister.start()
            lister.join(0.5)
        return replace(self, target)

    monkeypatch.setattr(type(run), "replace", slowly)
    exported = export(run)
    lister.join()
    assert seen[0][str(exported)]


@pytest.mark.parametrize("step", [(export_records, "write_json"), (RunFolder, "read_forgotten")])
def test_a_run_that_cannot_record_an_export_refuses_it(command, tmp_path, monkeypatch, step):
    def denied(*_):
        raise PermissionError(13, "Permission denied", "private")

    monkeypatch.setattr(*step, denied)
    status, _, error = command("export", stored("logged", tmp_path))
    assert (status, "cannot record this export" in error) == (2, True)
    assert not (tmp_path / "logged-export").exists()


def test_a_damaged_record_or_link_is_named(tmp_path):
    chain = stored("chain", tmp_path)
    trl_unlearn.forget(chain / "reward", "2", retrain=True, rebuild=True)
    export(chain / "reward")
    reward, agent = RunFolder(chain / "reward"), RunFolder(chain / "agent")
    note = max(reward.used_by.iterdir(), key=lambda path: path.stat().st_size)
    for path, reader in (
        (next(reward.exports.glob("*.json")), lambda: listed(reward.path)),
        (note, lambda: trl_unlearn.forget(reward.path, "3", retrain=True)),
        (agent.built_from, lambda: export(agent.path)),
    ):
        sound = path.read_text()
        path.write_text(sound.replace('"../', '".//'))
        with pytest.raises(UserError, match=f"{path.name} is damaged"):
            reader()
        path.write_text(sound)
