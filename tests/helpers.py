"""Short runs, and ways to look inside them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from trl_unlearn.core.state import flattened, load_state
from trl_unlearn.core.stored import read_json

TESTS = Path(__file__).parent
ROOT = TESTS.parent

# The periods share no factor, so stops and checkpoints fall inside episodes and between bursts.
TINY = {
    "device": "cpu",
    "steps": 120,
    "batch_size": 8,
    "network": {"hidden": [12]},
    "dqn": {"warmup": 10, "train_every": 7, "updates": 2, "target_every": 17, "buffer_size": 50},
    "eval": {"every": 40, "episodes": 2},
    "log": {"every": 10},
    "checkpoint": {"every": 33},
}
TINY_TRANSFER = TINY | {"transfer": {"ratio": 2}}
TINY_SAC = {key: value for key, value in TINY.items() if key != "dqn"} | {
    "method": "sac",
    "algorithm": "sac",
    "env": {"id": "toy_algorithm:Aim"},
    "sac": {"warmup": 10, "train_every": 7, "updates": 2, "buffer_size": 50},
    "transfer": {"ratio": 2},
}

TINY_PLANNER = {
    key: TINY_TRANSFER[key] for key in TINY_TRANSFER.keys() - {"batch_size", "network", "dqn"}
} | {"planner.every": 13}

# Enough to learn a task of two or three states.
LEARNS = {
    "device": "cpu",
    "steps": 300,
    "lr": 1e-2,
    "batch_size": 32,
    "network": {"hidden": [16]},
    "dqn": {"warmup": 20, "train_every": 5, "updates": 5, "target_every": 5},
    "exploration": {"end": 1},
    "eval": {"every": 0},
}


def slow(*case):
    """One case of a parametrised test, which `make test` leaves out."""
    return pytest.param(*case, marks=pytest.mark.slow)


def stop_at(step):
    return lambda report: report.step < step


def summary(run):
    return dict(read_json(run / "summary.json"))


def model_bytes(run):
    rows = run / "private" / "model_rows.safetensors"
    return (run / "model.safetensors").read_bytes() + (rows.read_bytes() if rows.exists() else b"")


def job_state(run):
    return load_state(run / "private" / "checkpoint.safetensors")["job"]


def replay(run, stream="target"):
    return job_state(run)[f"{stream}_replay"]["records"]


def same_weights(run, other):
    """The last weights, whichever are shipped."""
    ours, theirs = (flattened(job_state(each)["learner"]) for each in (run, other))
    names = [name for name in ours if name.startswith(("weights.", "greedy."))]
    assert names
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in names)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def events(run):
    """Each tag's `(step, value)` pairs in the order written, with none purged."""
    found = {}
    for path in sorted(run.glob("events.out.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value))
    return found


def curves(run):
    """The scalar curves that do not depend on the clock."""
    return {
        tag: [(step, value.simple_value) for step, value in points]
        for tag, points in events(run).items()
        if points[0][1].HasField("simple_value") and not tag.startswith("time/")
    }


def start_python(*arguments, **options):
    path = os.pathsep.join(filter(None, (str(TESTS), os.environ.get("PYTHONPATH"))))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def run_python(*arguments, **options):
    process = start_python(*arguments, **options)
    stdout, stderr = process.communicate(timeout=300)
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)
