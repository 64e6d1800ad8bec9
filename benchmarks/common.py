"""What the benchmarks share: cached results, timing, learning curves and intervals."""

import hashlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import numpy as np
from scipy import stats

import trl_unlearn
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core.files import write_text

ROOT = Path(__file__).resolve().parent.parent
PICTURES = ROOT / "docs" / "pictures"
RESULTS = ROOT / "runs" / "benchmarks"
# What the agents' comparisons hold fixed for every method. Their searches are in the tasks' units.
TUNED_WITH = {
    "standardise": False,
    "weight_decay": 0,
    "planner.relative_bonus": False,
    "eval.keep_best": False,
}
# Double DQN with nothing else, as a baseline and under the gate.
PLAIN_DQN = (
    "network.hidden=[128,128] network.dueling=false network.layer_norm=false dqn.double=true "
    "dqn.loss=huber dqn.n_step=3 dqn.train_every=4 dqn.updates=1 dqn.target_every=250 steps=50000"
)
Schema = TypeVar("Schema")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


def config_of(schema: type[Schema], *layers) -> Schema:
    """Load a config that must be a `schema`, so that mypy can check the keys read from it."""
    config = load_config(*layers)
    assert isinstance(config, schema)
    return config


def as_tuned(config, *overrides):
    """Load a config for the CPU, with whichever keys of `TUNED_WITH` it has."""
    given = load_config(config, *overrides)
    fixed = {key: value for key, value in TUNED_WITH.items() if given.value_of(key) is not None}
    return load_config(config, *overrides, fixed, {"device": "cpu"})


def kept(name, measure):
    """Return `measure()`, cached in RESULTS so that a stopped benchmark resumes where it was."""
    path = RESULTS / f"{name}.json"
    if not path.exists():
        RESULTS.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(measure()))
    return json.loads(path.read_text())


def digest(text):
    """Return a short hash of some settings, to name a cached result by."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def run_parts(parts, names, *arguments):
    """Call the functions in `parts` that the command line `names`, or else all of them."""
    known = {part.__name__: part for part in parts}
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"there is no part {unknown[0]!r}; the parts are {', '.join(known)}")
    for name in names or known:
        known[name](*arguments)


def timed(
    function: Callable[Arguments, Result], *arguments: Arguments.args, **options: Arguments.kwargs
) -> tuple[Result, float]:
    """Call a function, and return its result and the seconds that it took."""
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def curves(tag, config, *overrides):
    """Train, and return the evaluated steps and `tag` at each, `[seeds, steps]`."""
    settings = as_tuned(config, *overrides)

    def measure():
        points = {}

        def note(report):
            if report.step and report.step % settings.eval.every == 0:
                for name, value in report.metrics.items():
                    points.setdefault(name, {}).setdefault(report.step, []).append(value)

        with tempfile.TemporaryDirectory() as folder:
            trl_unlearn.train(settings.model_dump(), out=folder, callback=note)
        return points

    by_step = kept(f"curves-{digest(settings.model_dump_json())}", measure)[tag]
    return np.array(list(map(int, by_step))), np.array(list(by_step.values())).T


def half_width(samples):
    """Return the half-width of the 95% t interval of the mean over the first axis."""
    return stats.t.ppf(0.975, len(samples) - 1) * stats.sem(samples)


def with_interval(samples, digits):
    return f"{np.mean(samples):.{digits}f} ± {half_width(samples):.{digits}f}"


def share_with_interval(share, seeds):
    """Format `share(indices)` of all the seeds, with a 95% bootstrap interval."""
    draws = np.random.default_rng(0).integers(seeds, size=(2000, seeds))
    low, high = np.quantile([share(each) for each in draws], [0.025, 0.975])
    return f"{share(np.arange(seeds)):.0%} ({low:.0%} to {high:.0%})"


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print()


# A process inherits its parent's peak memory, so a small one stands in between.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measured_command(*arguments):
    """Run `trl-unlearn` in a new process, and return its JSON, seconds and peak memory in MB."""
    command = [sys.executable, "-m", "trl_unlearn", *map(str, arguments), "--json", "--quiet"]
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", PRINT_PEAK, *command], text=True)
    result, peak = printed.rsplit(maxsplit=1)
    peak_bytes = int(peak) * (1 if sys.platform == "darwin" else 1024)
    return json.loads(result), time.perf_counter() - start, peak_bytes / 1e6


def last_metrics(run):
    return json.loads((run / "summary.json").read_text())["metrics"]


def kept_run(measure, config, *overrides):
    """Train into a temporary folder, and cache what `measure` returns for the run."""
    settings = as_tuned(config, *overrides)

    def train_and_measure():
        with tempfile.TemporaryDirectory() as folder:
            return measure(trl_unlearn.train(settings.model_dump(), out=folder))

    return kept(f"{measure.__name__}-{digest(settings.model_dump_json())}", train_and_measure)
