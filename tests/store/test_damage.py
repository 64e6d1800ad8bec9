"""A flipped bit is named by whatever reads it, and readers cope with writers and permissions."""

import json
import os
import shutil
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from forgetting_helpers import MARKED, settings_of
from helpers import contents, model_bytes

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core import state
from trl_unlearn.core.state import load_state
from trl_unlearn.core.stored import read_json
from trl_unlearn.store import transaction
from trl_unlearn.store.run_folder import RunFolder


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A run with a deletion behind it, and the same run after a second one."""
    folder = tmp_path_factory.mktemp("sound")
    settings = settings_of("logged", folder) | {"exclude_users": ["hal"], "steps": 105}
    trl_unlearn.forget(run := trl_unlearn.train(settings, out=folder / "run"), "bob")
    trl_unlearn.forget(after := shutil.copytree(run, folder / "after"), MARKED)
    return run, after


@pytest.fixture
def run(sound, tmp_path):
    return shutil.copytree(sound[0], tmp_path / "run")


def flip(path, byte, bit):
    held = bytearray(path.read_bytes())
    held[byte] ^= 1 << bit
    path.write_bytes(held)


def read(path):
    values = state.flattened(load_state(path) if path.suffix != ".json" else read_json(path))
    return {key: getattr(value, "tolist", lambda v=value: v)() for key, value in values.items()}


def test_no_flipped_bit_in_any_file_is_read_as_another_value(run):
    rng, paths = np.random.default_rng(0), [*run.rglob("*.json"), *run.rglob("*.safetensors")]
    assert len(paths) > 15
    for path in paths:
        held, expected = path.read_bytes(), read(path)
        for byte in rng.integers(len(held), size=25):
            flip(path, byte, rng.integers(8))
            try:
                found = read(path)
            except UserError as error:
                found = expected if str(path) in str(error) and "\n" not in str(error) else None
            assert found == expected
            path.write_bytes(held)


def flipped_weights(run):
    for path in (paths := list(run.glob("private/snapshots/*_step_105.safetensors"))):
        held = path.read_bytes()
        size = int.from_bytes(held[:8], "little")
        start, _ = json.loads(held[8 : 8 + size])["job/learner/weights/base.1.bias"]["data_offsets"]
        flip(path, 8 + size + start + 3, 6)
    return paths


def test_a_damaged_snapshot_stops_a_deletion(run, command):
    damaged, before = flipped_weights(run), contents(run)
    status, out, error = command("forget", run, "--user", MARKED, "--quiet")
    assert (status, out, error.count("\n"), contents(run)) == (2, "", 1, before)
    assert any(f"{path} is damaged" in error for path in damaged)


def test_without_checksums_that_deletion_would_be_wrong(run, sound, monkeypatch):
    flipped_weights(run)
    monkeypatch.setattr(state.Stored, "pop", lambda *_: None)
    assert trl_unlearn.forget(run, MARKED)["guarantee"] == "exact"
    assert model_bytes(run) != model_bytes(sound[1])


@pytest.mark.parametrize(
    "name",
    ["private/log.safetensors", "private/forgotten.json", "private/config.json", "summary.json"],
)
def test_forget_names_a_damaged_file(run, name):
    flip(run / name, -30, 0)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        trl_unlearn.forget(run, MARKED)


def test_compare_names_damaged_curves_and_takes_those_that_are_being_written(run):
    (path,) = run.glob("events.out.*")
    path.write_bytes(path.read_bytes()[:-3])
    assert trl_unlearn.compare(run)["rows"]
    flip(path, -100, 0)
    with pytest.raises(UserError, match=f"{path.name} is damaged"):
        trl_unlearn.compare(run)


@pytest.fixture
def committed(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(transaction.Transaction, "finish", lambda _: None)
        trl_unlearn.forget(run, MARKED)
    return RunFolder(run)


@pytest.mark.parametrize("reader", [trl_unlearn.load, trl_unlearn.compare])
def test_a_reader_waits_for_a_commit(committed, sound, reader):
    holds = threading.Event()

    def writer():
        with committed.locked():
            holds.set()
            threading.Event().wait(0.3)
            transaction.Transaction(committed).finish()

    (thread := threading.Thread(target=writer)).start()
    holds.wait()
    reader(committed.path)
    assert model_bytes(committed.path) == model_bytes(sound[1])
    thread.join()


def test_a_reader_does_not_wait_for_ever(committed, monkeypatch):
    monkeypatch.setattr(transaction, "COMMIT_SECONDS", 0)
    with committed.locked(), pytest.raises(UserError, match="another process"):
        trl_unlearn.load(committed.path)


@pytest.mark.skipif(not hasattr(os, "seteuid"), reason="needs POSIX permissions")
def test_a_read_only_run_is_read_and_is_not_changed(sound, command, tmp_path):
    """The superuser may write anywhere, so acts as someone else."""
    with tempfile.TemporaryDirectory() as scratch:
        run = shutil.copytree(sound[0], Path(scratch, "run"))
        changes = [
            ("forget", run, "--user", MARKED),
            ("resume", run, "--steps", 200),
            ("audit", run),
        ]
        metrics = [("eval", run, "--episodes", 1), ("compare", run)]
        for each in metrics:  # So that every module is imported.
            command(*each)
        for path in (run.parent, run, *run.rglob("*")):
            path.chmod(0o555)
        before, user = contents(run), os.geteuid()
        os.seteuid(user or 65534)
        try:
            outcomes = [command(*each) for each in (*metrics, *changes)]
        finally:
            os.seteuid(user)
        assert [status for status, _, _ in outcomes] == [0, 0, 2, 2, 2]
        assert all("cannot be written" in error for _, _, error in outcomes[2:])
        assert contents(run) == before
