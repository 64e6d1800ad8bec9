"""`exact_logged`, unchanged, beside cloning and d3rlpy on logs of three qualities.

python benchmarks/offline.py [--d3rlpy PYTHON] [--sides NAME ...]

PYTHON is that of an environment with d3rlpy, which needs another Gymnasium than ours. Every network
gets the same number of updates. Times are CPU seconds: all of our `train`, and d3rlpy's `fit`.
"""

import argparse
import functools
import subprocess
import tempfile
import time
from pathlib import Path

import logs
import numpy as np
import torch
from common import kept, print_table, with_interval

import trl_unlearn
from trl_unlearn.configs.loading import load_config

# The config was chosen on logs of seed 100, and on none of Hopper or of random MountainCar.
SEEDS = [0, 1, 2]
OURS: dict[str, dict[str, object]] = {
    "exact_logged": {},
    "cloning": {"algorithm": "bc", "unlearning.shards": 1},
    "sharded cloning": {"algorithm": "bc"},
}


def scored(task, act, seconds):
    return {"score": logs.score(task, logs.returns_of(act, task).mean()), "seconds": seconds}


def ours(side, task, quality, seed):
    path = logs.log_of(task, quality, seed)
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        trl_unlearn.train("exact_logged", OURS[side], {"seed": seed}, data=path, out=folder)
        seconds = time.process_time() - start
        return scored(task, logs.acting(trl_unlearn.load(folder).module), seconds)


def d3rlpy(python, task, quality, seed):
    script, updates = Path(__file__).with_name("d3rlpy_side.py"), load_config("exact_logged").steps
    with tempfile.TemporaryDirectory() as folder:
        out = f"{folder}/policy.pt"
        given = script, logs.log_of(task, quality, seed), seed, updates, out
        printed = subprocess.check_output([python, *map(str, given)], text=True)
        seconds, bound = printed.split()[-2:]
        act, scale = logs.acting(torch.jit.load(out)), round(float(bound))
        return scored(task, lambda rows: act(rows) * scale, float(seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d3rlpy", metavar="PYTHON")
    parser.add_argument("--sides", nargs="+", choices=[*OURS, "d3rlpy"])
    given = parser.parse_args()
    sides = {name: functools.partial(ours, name) for name in OURS}
    if given.d3rlpy:
        sides["d3rlpy"] = functools.partial(d3rlpy, given.d3rlpy)
    sides = {name: sides[name] for name in given.sides or sides}

    def result(name, task, quality, seed):
        measure = functools.partial(sides[name], task, quality, seed)
        found = kept(f"offline-{name}-{task}-{quality}-{seed}", measure)
        return found["score"], found["seconds"]

    # Each is [seeds, logs, sides].
    found = [[[result(name, *log, seed) for name in sides] for log in logs.LOGS] for seed in SEEDS]
    scores, seconds = np.moveaxis(np.array(found), -1, 0)
    rows = [
        [
            *log,
            *(with_interval(each, 2) for each in scores[:, at].T),
            *seconds[:, at].mean(0).round(),
        ]
        for at, log in enumerate(logs.LOGS)
    ]
    means = (with_interval(each, 2) for each in scores.mean(1).T)
    rows.append(["mean", "", *means, *seconds.mean((0, 1)).round(1)])
    print_table(["task", "log", *sides, *(f"{name}, seconds" for name in sides)], rows)


if __name__ == "__main__":
    main()
