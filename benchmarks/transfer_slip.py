"""How much of the true density ratio's gain each estimator recovers, where the slip differs.

python benchmarks/transfer_slip.py [dqn] [lake]

On the grid, RWT-DQN keeps the settings that it was tuned to in transfer.py.
"""

import sys

from common import print_table, share_with_interval, with_interval
from tuning import GRID, ONE_EPISODE, Task, final, run, tune

RATIOS = ("one", "known", "counts", "kernel", "classifier")
SLIPS = {"env.kwargs.slip": 0.1, "transfer.source.kwargs.slip": 0.8}
LAKE = Task(
    "Table on FrozenLake 8x8",
    {
        "method": "tabular",
        "steps": 10_000,
        "env.id": "FrozenLake8x8-v1",
        "planner": {"horizon": 200, "every": 500},
        "exploration": {"start": 0.3, "end": 0.1},
        "transfer": {"source.kwargs.success_rate": 0.8, "exploration": 0.3, "guard": True},
        "eval.every": 1_000,
    },
    {},
    fixed=ONE_EPISODE,
)


def recovered(finals, method):
    def share(seeds):
        one, known, estimated = (finals[each][seeds].mean() for each in ("one", "known", method))
        return (estimated - one) / (known - one)

    return share_with_interval(share, len(finals[method]))


def report(task, settings_for):
    finals = {
        method: final(run(task, "rwt", *settings_for(method), with_ratio(method))[1])
        for method in RATIOS
    }
    rows = [
        [method, with_interval(own, 3), recovered(finals, method) if at > 1 else ""]
        for at, (method, own) in enumerate(finals.items())
    ]
    print_table([task.title, "final", "of the true ratio's gain"], rows)


def with_ratio(method):
    return {"transfer.density_ratio.method": method}


def best_on_the_lake(method):
    """Tune the correction for each ratio: it is a table here, and could make up for the slip."""

    def score(settings):
        return final(
            run(LAKE, "rwt", settings, with_ratio(method), seeds=(100, 101, 102))[1]
        ).mean()

    best = max(({"transfer.correction.ridge": ridge} for ridge in (0.1, 3, 100)), key=score)
    print(method, best, file=sys.stderr)
    return [best]


def main(names):
    for name in names:
        if name == "lake":
            report(LAKE, best_on_the_lake)
        else:
            settings = tune(GRID[name], "rwt"), SLIPS, {"steps": 2_000, "eval.every": 100}
            report(GRID[name], lambda _method, settings=settings: settings)


if __name__ == "__main__":
    main(sys.argv[1:] or ["dqn", "lake"])
