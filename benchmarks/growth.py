"""Step time, memory and the cost of checkpoints, as replay fills to a million rows a seed.

Run it while nothing else runs, on Linux: python benchmarks/growth.py [SEEDS]
"""

import resource
import statistics
import sys
import tempfile
import time
from unittest import mock

from common import print_table

from trl_unlearn import train
from trl_unlearn.training.trainer import Trainer

ROWS, WINDOW = 1_000_000, 100_000
# Two observations, the action, the reward and two flags.
RAW_BYTES = 2 * 4 * 4 + 8 + 4 + 2


def main(seeds=1):
    clock, peaks, saves, save = {}, {}, [], Trainer.save

    def timed_save(trainer):
        start = time.perf_counter()
        save(trainer)
        saves.append(time.perf_counter() - start)

    def note(report):
        clock[report.step] = time.perf_counter()
        peaks[report.step] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    settings = {
        "device": "cpu",
        "steps": ROWS,
        "seeds": list(range(seeds)),
        "network.hidden": [64, 64],
        "dqn.buffer_size": ROWS,
        "exploration.fraction": 0.008,  # As many steps as in the Zoo's run.
        "eval": {"every": 0, "keep_best": False},
    }
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Trainer, "save", timed_save):
        start = time.perf_counter()
        train("dqn_cartpole", settings, out=folder, callback=note)
        total = time.perf_counter() - start

    def per_step(end):
        steps = range(end - WINDOW // 2, end, 1000)
        return statistics.fmean(clock[at + 1000] - clock[at] for at in steps) / 1000 / seeds

    ends = range(WINDOW, ROWS + 1, 3 * WINDOW)
    print_table(
        ["rows", "us a step, checkpoints included", "peak memory"],
        [[f"{end:,}", f"{per_step(end) * 1e6:.0f}", f"{peaks[end] / 1e6:.0f} MB"] for end in ends],
    )
    grown = (peaks[ROWS] - peaks[WINDOW]) / ((ROWS - WINDOW) * RAW_BYTES * seeds)
    print(f"Memory grew by {grown:.2f} times the raw rows.")
    print(f"Checkpoints took {sum(saves) / total:.1%} of {total:.0f} s.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
