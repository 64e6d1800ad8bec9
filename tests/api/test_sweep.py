"""A sweep's runs are those that `train` gives, wherever they ran and whatever stopped them."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import yaml
from forgetting_helpers import MARKED, ROSTER, SETTINGS, logged_rows, settings_of, traces, write_csv
from helpers import (
    TESTS,
    TINY,
    contents,
    curves,
    model_bytes,
    run_python,
    start_python,
    summary,
)

import trl_unlearn
from trl_unlearn import UserError, sweep
from trl_unlearn.api.sweeping import command as sweeping
from trl_unlearn.api.sweeping import executors, tasks
from trl_unlearn.store.transaction import Transaction


@pytest.fixture
def here(monkeypatch):
    """Run a sweep's tasks in this process, one at a time, and return the list of them."""
    done = []
    monkeypatch.chdir(Path.cwd())
    monkeypatch.setattr(sys, "path", list(sys.path))

    def do(own, task, threads, needs_gpu):
        with own._lock:
            done.append(task)
            return tasks.attempt(task, [])

    monkeypatch.setattr(executors.LocalExecutor, "do", do)
    return done


def doomed(tmp_path, name="Doomed"):
    return {"env.id": f"toys:{name}", "env.kwargs": {"marker": str(tmp_path / "marker")}}


def saved(path, settings):
    path.write_text(yaml.dump(settings))
    return path


def assert_as_trained(train, run):
    alone = train(run / "config.yaml")
    for own in list(run.glob("seed_*")) or [run]:
        same = alone / own.relative_to(run)
        assert (model_bytes(own), curves(own)) == (model_bytes(same), curves(same))


def test_each_point_is_a_run_and_one_that_fails_stops_no_other(command, train, tmp_path, here):
    arguments = ["sweep", saved(tmp_path / "tiny.yaml", TINY), "seeds=[0,1]", "--out", "all"]
    arguments += ["--grid", "lr=[1e-3,1e30]", "--grid", "network.hidden=[[4],[5,6]]"]
    status, out, _ = command(*arguments, "--json")
    runs = json.loads(out)["runs"]
    assert status == 1
    assert [tuple(run["settings"].values()) for run in runs] == [
        (lr, hidden) for lr in (1e-3, 1e30) for hidden in ([4], [5, 6])
    ]
    assert [run["error"] and "not finite" in run["error"] for run in runs] == [None] * 2 + [
        True
    ] * 2
    assert runs[1]["metrics"] == summary(tmp_path / "all/run_1")["metrics"]
    assert_as_trained(train, tmp_path / "all/run_1")

    before, here[:] = contents(tmp_path / "all/run_0"), []
    status, out, _ = command(*arguments)
    assert "all/run_0  lr=0.001  network.hidden=[4]  train/return" in out
    assert (len(here), contents(tmp_path / "all/run_0")) == (2, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": "lr=0.1"}, "should be a list"),
        ({"grid": {"lr": []}}, "should be a list"),
        ({"grid": ["lr=[1]", "lr=[2]"]}, "lr twice"),
        ({"grid": {"lr": [1, 1.0]}}, "same config"),
        ({"grid": {"lr": [1, -1]}}, "lr: should be greater"),
        ({"grid": {"gama": [1]}}, "unknown key 'gama'"),
        ({"grid": {"env.id": ["CartPole-v1", "CartPol-v1"]}}, "cannot make env"),
        ({"grid": {"seed": range(10**9)}}, "at most 10,000"),
        ({"workers": 0}, "1 or more"),
        ({"spread_shards": True}, "no shards"),
    ],
)
def test_a_mistake_writes_nothing(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        sweep(TINY, out=tmp_path / "all", **arguments)
    assert not list(tmp_path.iterdir())


def test_a_folder_keeps_to_its_own_sweep(tmp_path, here):
    sweep(TINY, "steps=20", grid={"seed": [0]}, out=tmp_path / "all")
    with pytest.raises(UserError, match="holds another sweep"):
        sweep(TINY, "steps=20", grid={"seed": [1]}, out=tmp_path / "all")
    with pytest.raises(UserError, match="its own grid"):
        sweep(tmp_path / "all", "steps=30")
    with pytest.raises(UserError, match="not an empty folder"):
        sweep(TINY, out=tmp_path)
    with pytest.raises(UserError, match="is a sweep"):
        trl_unlearn.resume(tmp_path / "all")


def test_a_sweep_that_goes_on_elsewhere_reads_the_same_files(tmp_path, here, monkeypatch):
    settings = settings_of("logged", tmp_path) | {"data.path": "log.csv"}
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("trl_unlearn.api.training.resume", lambda _: None)
        sweep(settings, out="all")
    monkeypatch.chdir("all")
    assert sweep(".")["runs"][0]["error"] is None


def test_a_worker_that_is_always_lost_is_given_up_on(tmp_path, monkeypatch):
    def lost(*_):
        tries.append(1)
        raise executors.WorkerLostError

    tries = []
    monkeypatch.setattr(executors.LocalExecutor, "do", lost)
    assert "lost 3 times" in sweep(TINY, out=tmp_path / "all")["runs"][0]["error"]
    assert len(tries) == sweeping.TRIES


@pytest.mark.parametrize("kind", ["transfer", "logged"])
@pytest.mark.slow
def test_spread_shards_make_the_same_agent(train, tmp_path, here, kind):
    settings = settings_of(kind, tmp_path) | {"seeds": [0, 1]}
    result = sweep(settings, out=tmp_path / "all", workers=4, spread_shards=True)
    assert [task.kind for task in here] == ["start", *["shards"] * 4, "resume"]
    assert_as_trained(train, run := Path(result["runs"][0]["run"]))
    assert trl_unlearn.forget(run, MARKED)["guarantee"] == "exact"
    assert not traces(tmp_path / "all")


def test_a_deletion_reaches_shards_that_are_ahead_of_their_run(train, tmp_path, here, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("trl_unlearn.api.training.resume", lambda _: None)
        sweep(SETTINGS["sharded"], out=tmp_path / "all", workers=2, spread_shards=True)
    run = tmp_path / "all/run_0"
    assert traces(run) == {"id", "observation", "reward"}
    trl_unlearn.forget(run, MARKED)
    assert not traces(tmp_path / "all")
    sweep(tmp_path / "all", workers=2, spread_shards=True)
    assert model_bytes(run) == model_bytes(train(SETTINGS["sharded"], {"exclude_users": [MARKED]}))


@pytest.mark.slow
def test_a_lost_process_is_retried_from_its_checkpoint(train, tmp_path):
    result = sweep(TINY, doomed(tmp_path), grid={"seed": [0, 1]}, out=tmp_path / "all", workers=1)
    assert [run["error"] for run in result["runs"]] == [None, None]
    assert len(list((tmp_path / "all/run_0").glob("events.*"))) == 2
    assert_as_trained(train, tmp_path / "all/run_0")


@pytest.mark.slow
def test_a_stopped_sweep_continues(train, tmp_path, here):
    config = saved(tmp_path / "tiny.yaml", TINY | doomed(tmp_path, "Waits"))
    arguments = ["sweep", config, "--grid", "seed=[0,1]", "--workers", 1, "--out", tmp_path / "all"]
    process = start_python("-m", "trl_unlearn", *arguments)
    while not (tmp_path / "marker").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert "continues it" in process.communicate(timeout=120)[1]
    assert 40 <= summary(tmp_path / "all/run_0")["step"] < 120
    assert not (tmp_path / "all/run_1/summary.json").exists()

    (tmp_path / "marker").rename(tmp_path / "marker.over")
    for run in sweep(tmp_path / "all")["runs"]:
        assert_as_trained(train, Path(run["run"]))


@pytest.fixture
def ray_address(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system: loopback only.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # The paths of its sockets must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = start_python(TESTS / "ray_cluster.py", folder, stdin=subprocess.PIPE)
        try:
            address = cluster.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address
        finally:
            print(cluster.communicate(timeout=120)[1])


@pytest.mark.slow
def test_ray_loses_a_worker_and_gives_the_local_results(train, tmp_path, ray_address):
    config = saved(tmp_path / "shards.yaml", SETTINGS["sharded"] | doomed(tmp_path))
    arguments = ["sweep", config, "--grid", "lr=[0.01,0.001]", "--spread-shards", "--out", "all"]
    done = run_python("-m", "trl_unlearn", *arguments, "--address", ray_address, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "marker").exists()
    for run in ("run_0", "run_1"):
        assert_as_trained(train, tmp_path / "all" / run)


def test_a_whole_sweep_forgets(command, train, tmp_path, here):
    settings, folder = settings_of("logged", tmp_path), tmp_path / "all"
    others = write_csv(tmp_path / "others.csv", logged_rows(["ann", "bob", "cy"]))
    grid = {"lr": [1e-3, 1e30], "data.path": [settings["data.path"], others]}
    runs = sweep(settings, grid=grid, out=folder)["runs"]
    assert [bool(run["error"]) for run in runs] == [False, False, True, True]
    assert all(traces(folder / name) for name in ("run_0", "run_2"))
    before = contents(folder)
    with pytest.raises(UserError, match="have no 'nobody', and 2 more have no checkpoint"):
        trl_unlearn.forget(folder, [MARKED, "nobody"])
    assert contents(folder) == before

    status, out, _ = command("forget", folder, "--user", MARKED, "--reference", "R-1")
    assert (status, out.count("Reference: R-1"), out.count("None of these people")) == (0, 3, 1)
    assert not traces(folder)
    assert model_bytes(folder / "run_0") == model_bytes(
        train(settings, {"exclude_users": [MARKED], "lr": 1e-3})
    )
    sweep(settings, grid=grid, out=folder)
    assert not traces(folder)


def test_a_run_names_the_others_of_its_sweep_that_still_hold_the_person(tmp_path, here):
    folder = tmp_path / "all"
    sweep(settings_of("logged", tmp_path), grid={"seed": [0, 1, 2]}, out=folder)
    trl_unlearn.forget(folder / "run_1", MARKED)
    outside = trl_unlearn.forget(folder / "run_0", MARKED)["outside"]
    assert "run_2 of the same sweep: give `forget` the sweep's folder" in outside


def test_a_sweep_asks_before_it_retrains_and_a_failure_stops_no_other(
    command, tmp_path, here, monkeypatch
):
    folder = tmp_path / "all"
    sweep(TINY | {"env.id": "toys:Clinic", "roster": ROSTER}, grid={"seed": [0, 1]}, out=folder)
    status, _, error = command("forget", folder, "--user", MARKED)
    assert (status, "2 of the runs" in error, "--retrain" in error) == (2, True, True)

    def commit(own, runs, kept, commit=Transaction.commit):
        if runs[0].path.name == "run_0":
            raise OSError("No space left on device")
        commit(own, runs, kept)

    with monkeypatch.context() as patch:
        patch.setattr(Transaction, "commit", commit)
        status, out, _ = command("forget", folder, "--user", MARKED, "--retrain")
    assert (status, f"NOT FORGOTTEN in {folder / 'run_0'}" in out) == (1, True)
    assert (bool(traces(folder / "run_0")), bool(traces(folder / "run_1"))) == (True, False)
    assert command("forget", folder, "--user", MARKED, "--retrain")[0] == 0
    assert not traces(folder)


def test_the_runs_that_are_in_a_sweeps_folder_forget(tmp_path, here):
    folder, settings = tmp_path / "all", settings_of("logged", tmp_path)
    sweep(settings, grid={"seed": [0, 1]}, out=folder)
    (folder / "run_1").rename(folder / "best")
    trl_unlearn.train(settings, out=folder / "later")
    (folder / "run_0-export").mkdir()
    for name in ("config.yaml", "model.safetensors"):
        (folder / "run_0-export" / name).touch()
    (folder / "best" / "config.yaml").rename(tmp_path / "config.yaml")
    with pytest.raises(UserError, match="best is not a run folder"):
        trl_unlearn.forget(folder, MARKED)
    (tmp_path / "config.yaml").rename(folder / "best" / "config.yaml")
    assert len(trl_unlearn.forget(folder, MARKED)["runs"]) == 3
    assert not traces(folder)


def test_another_tools_sweep_file_does_not_hide_a_run(train):
    run = train(TINY)
    (run / "sweep.json").write_text("{}")
    assert len(trl_unlearn.compare(run)["rows"]) == 1
    assert trl_unlearn.forget(run, "0", retrain=True)["forgotten"] == 1


def test_a_summary_file_does_not_hide_a_sweep(train, tmp_path):
    (tmp_path / "grid").mkdir()
    train(TINY).rename(tmp_path / "grid" / "run_0")
    for name in ("sweep.json", "summary.json"):
        (tmp_path / "grid" / name).write_text("{}")
    assert len(trl_unlearn.forget(tmp_path / "grid", "0", retrain=True)["runs"]) == 1
