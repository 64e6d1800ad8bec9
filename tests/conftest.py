import functools
import itertools
import signal
import sys
import tomllib

import numpy as np
import pytest
import torch
from helpers import ROOT
from hypothesis import settings
from reward_helpers import save_tiny_model

import trl_unlearn
from trl_unlearn import cli
from trl_unlearn.core import seeding

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def train(tmp_path):
    """`trl_unlearn.train`, into a new folder each time."""
    folders = (tmp_path / f"run{number}" for number in itertools.count())
    return lambda *args, **kwargs: trl_unlearn.train(*args, out=next(folders), **kwargs)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """The command line, run in `tmp_path` in this process. Gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["trl-unlearn", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random text model, by architecture."""
    return functools.cache(lambda kind: save_tiny_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def own_method(tmp_path, monkeypatch):
    """Installs examples/own_method as pip would, and gives a small config of it."""
    source = ROOT / "examples" / "own_method"
    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    (info := tmp_path / "site" / "ridge_method-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1.0\n")
    ((group, entries),) = project["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    for folder in (source, info.parent):
        monkeypatch.syspath_prepend(folder)
    features = np.random.default_rng(0).normal([0, 50], [1, 10], (60, 2))
    rows = [f"{at % 12},{a},{b},{3 * a - b / 10}" for at, (a, b) in enumerate(features)]
    (table := tmp_path / "table.csv").write_text("\n".join(["user_id,a,b,target", *rows]))
    return {"method": "ridge", "device": "cpu", "steps": 40, "data": {"path": str(table)}}


@pytest.fixture
def brief_tuning(monkeypatch):
    """For Bayesian tests that need settings to be learned, but not well."""
    monkeypatch.setattr("trl_unlearn.bayes.tuning.LONG", (15, 0.3))
    monkeypatch.setattr("trl_unlearn.bayes.objectives.STEPS", 80)


@pytest.fixture
def seeded_noise(monkeypatch):
    """Privacy's randomness, made repeatable. Each learner still gets a stream of its own."""
    seeds = itertools.count()
    monkeypatch.setattr(seeding, "secret_generator", lambda: np.random.default_rng(next(seeds)))
