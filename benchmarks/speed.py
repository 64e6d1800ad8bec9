"""Steps per second of one seed of `dqn_cartpole`, and of Stable-Baselines3 with its settings.

Both log to TensorBoard. Run it while nothing else runs: python benchmarks/speed.py
"""

import statistics
import tempfile
import time

import peer
from common import print_table

from trl_unlearn import train

SEEDS = range(3)


def ours(seed, threads, folder, *overrides):
    """The whole call, so building, checkpoints and the summary count against us."""
    start = time.perf_counter()
    train(
        "dqn_cartpole", {"seed": seed, "threads": threads, "device": "cpu"}, *overrides, out=folder
    )
    return peer.ZOO["CartPole-v1"]["steps"] / (time.perf_counter() - start)


SIDES = {
    "Stable-Baselines3": lambda *how: peer.steps_per_second("CartPole-v1", *how),
    "ours, evaluation off": lambda *how: ours(*how, "eval.every=0"),
    "ours, as bundled": ours,
}


def main():
    rows = []
    for threads in (1, 2):
        speeds = {name: [] for name in SIDES}
        for seed in SEEDS:
            for name, measure in SIDES.items():
                with tempfile.TemporaryDirectory() as folder:
                    speeds[name].append(measure(seed, threads, folder))
        theirs, *own = map(statistics.median, speeds.values())
        rows.append(
            [threads, f"{theirs:,.0f}", *(f"{each:,.0f} ({each / theirs:.2f}x)" for each in own)]
        )
    print_table(["threads", *SIDES], rows)


if __name__ == "__main__":
    main()
