"""RWT on the grid as the source gets worse: larger shifts, no structure, and misleading rewards.

python benchmarks/transfer_shifts.py [dqn] [tabular]

Every method keeps the settings that it was tuned to in transfer.py.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from common import PICTURES, print_table, share_with_interval, with_interval
from tuning import COLOURS, GRID, MODES, UNGUARDED, final, plot_band, run, tune

SHIFTS = [0.0, 0.5, 1.5]
KINDS = {"structured": "-", "independent": "--"}
LINES = {
    "RWT without the guard": ("rwt", COLOURS["rwt"], UNGUARDED, KINDS),
    "RWT": ("rwt", "C9", {}, ["independent"]),
    "pooled": ("pool", COLOURS["pool"], {}, KINDS),
}
SWEPT = ("dqn", "tabular")
MISLEADING = {
    "negated": {
        "transfer.source.id": "trl_unlearn/ShiftedTask-v0",
        "transfer.source.kwargs": {
            "task": "trl_unlearn/RandomRewardGrid-v0",
            "reward": {"scale": -1},
        },
    },
    "random": {"transfer.source.kwargs": {"task_seed": 7}},
}


def shifted(kind, size):
    kind = kind if size else "structured"  # Without a size, both kinds are one source.
    return {"transfer.source.kwargs": {"shift": size, "shift_kind": kind}}


def sweep(name, axes):
    task, rows = GRID[name], []
    sizes = SHIFTS if name == "dqn" else sorted([*SHIFTS, 0.25, 1.0, 3.0])
    alone = final(run(task, "none", tune(task, "none"))[1])
    plot_band(
        axes, sizes, np.tile(alone[:, None], len(sizes)), MODES["none"], color=COLOURS["none"]
    )
    for label, (mode, colour, settings, kinds) in LINES.items():
        if label == "RWT" and name == "dqn":
            continue
        tuned = tune(task, mode) | settings
        for kind in kinds:
            finals = [final(run(task, mode, tuned, shifted(kind, size))[1]) for size in sizes]
            style = {"color": colour, "ls": KINDS[kind], "marker": "."}
            plot_band(axes, sizes, np.column_stack(finals), f"{label}, {kind}", **style)
            rows.append([f"{label}, {kind}", *(with_interval(each, 2) for each in finals)])
    axes.set(title=task.title, xlabel="size of the shift (rewards are 0 to 1)")
    print_table([f"{task.title}; target only {with_interval(alone, 2)}", *sizes], rows)


def ratio_of(ours, theirs):
    return share_with_interval(lambda seeds: ours[seeds].mean() / theirs[seeds].mean(), len(ours))


def mislead(name):
    task, rows = GRID[name], []
    tuned, alone = tune(task, "rwt"), final(run(task, "none", tune(task, "none"))[1])
    for kind, source in MISLEADING.items():
        guarded, unguarded = (
            final(run(task, "rwt", tuned, source, {"transfer.guard": guard})[1])
            for guard in (True, False)
        )
        scores = (with_interval(each, 2) for each in (alone, guarded, unguarded))
        rows.append([kind, *scores, ratio_of(guarded, alone)])
    print_table([task.title, "target only", "RWT", "without the guard", "RWT / target only"], rows)


def main(names):
    figure, panels = plt.subplots(
        1, len(SWEPT), figsize=(9, 3.6), layout="constrained", sharey=True
    )
    for name in names:
        mislead(name)
        sweep(name, panels[SWEPT.index(name)])
    if set(SWEPT) <= set(names):
        panels[0].set_ylabel("final score: 0 is random, 1 optimal")
        figure.legend(*panels[1].get_legend_handles_labels(), loc="outside right center")
        figure.savefig(PICTURES / "shifts.png", dpi=100)


if __name__ == "__main__":
    main(sys.argv[1:] or SWEPT)
