"""What sharding costs in return, and what a deletion costs in updates, time, disk and memory.

python benchmarks/shards.py [grid] [costs]

Run `costs` while nothing else runs.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import (
    kept_run,
    last_metrics,
    print_table,
    run_parts,
    timed,
    with_interval,
)

import trl_unlearn

CONFIG, SEEDS = "exact_rwt_dqn_grid", range(10)
ONE, NO_SOURCE = "unlearning.shards=1", "transfer.mode=none unlearning.pretrain=0"
ARMS = {
    "RWT-DQN, 8 shards": "",
    "RWT-DQN, unsharded": ONE,
    "RWT-DQN, unsharded, an eighth of the updates": f"{ONE} dqn.updates=4",
    "DQN, 8 shards": NO_SOURCE,
    "DQN, unsharded": f"{NO_SOURCE} {ONE}",
}
TRIALS = [
    f"lr={lr} transfer.correction.lr={lr / 2} dqn.target_every={every} exploration.end={end}"
    for lr, every, end in ((4e-3, 8, 0.5), (2e-3, 8, 0.2), (2e-3, 32, 0.5), (6e-3, 16, 1))
]
TUNING = "seed=100 env.kwargs.task_seed=100"
DELETIONS, PEOPLE = 24, 384


def optimality(run):
    return {"optimality": last_metrics(run)["eval/optimality"]}


def score(*settings):
    overrides = " ".join(settings).split()
    return kept_run(optimality, CONFIG, overrides, "eval.every=3072")["optimality"]


def grid():
    rows = []
    for title, arm in ARMS.items():
        tried = {trial: score(arm, trial, TUNING) for trial in TRIALS}
        print(title, tried, flush=True)
        best = max(tried, key=tried.__getitem__)
        scores = [score(arm, best, f"seed={seed}") for seed in SEEDS]
        rows.append([title, with_interval(scores, 3), best])
        print(*rows[-1], flush=True)
    print_table(["learner", "optimality", "chosen"], rows)


def megabytes(run):
    return sum(path.stat().st_size for path in run.rglob("*") if path.is_file()) / 1e6


def costs():
    """Measure deletions, each from a fresh copy of one run, of people spread over the roster."""
    rows, people = [], np.linspace(0, PEOPLE, DELETIONS, endpoint=False).astype(int) + 4
    reports = []
    for title in ("RWT-DQN, 8 shards", "DQN, 8 shards", "RWT-DQN, unsharded"):
        with tempfile.TemporaryDirectory() as folder:
            reports.clear()
            start = time.perf_counter()
            run = trl_unlearn.train(
                CONFIG,
                ARMS[title].split(),
                "device=cpu",
                out=Path(folder, "run"),
                callback=lambda _: reports.append(time.perf_counter()),
            )
            # The first snapshot waits for the pretraining, which counts on neither side.
            whole, training = reports[-1] - start, np.diff(reports).mean() * len(reports)
            updates, seconds = [], []
            for person in people if ONE not in ARMS[title] else people[[1, -2]]:
                copy = shutil.copytree(run, Path(folder, "copy"))
                receipt, took = timed(forget_or_nearest, copy, person)
                cost = receipt["cost"]
                seconds.append(took)
                updates.append(cost["updates"])
                shutil.rmtree(copy)
            rows.append(
                [
                    title,
                    f"{cost['updates_to_retrain']:,}",
                    f"{training:.0f} s ({whole:.0f} s)",
                    f"{np.mean(updates):,.0f} (at most {max(updates):,})",
                    f"{np.mean(seconds):.1f} s",
                    f"{megabytes(run):.0f} MB",
                ]
            )
    header = ["learner", "updates", "training (with pretraining)", "a deletion", "its time", "disk"]
    print_table(header, rows)


def forget_or_nearest(run, person):
    """Forget this person or the nearest before: a crowded shard never reaches its last ones."""
    try:
        return trl_unlearn.forget(run, int(person))
    except trl_unlearn.UserError:
        if not person:
            raise
        return forget_or_nearest(run, person - 1)


if __name__ == "__main__":
    run_parts([grid, costs], sys.argv[1:])
