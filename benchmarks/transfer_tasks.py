"""Five ways of using a simulator with the wrong dynamics, on three of Gymnasium's tasks.

python benchmarks/transfer_tasks.py [lake] [taxi] [acrobot]

Every method that uses the source begins from the same network, trained on the source alone.
"""

import sys

import matplotlib.pyplot as plt
from common import PICTURES, half_width, print_table, with_interval
from tuning import (
    MODES,
    UNGUARDED,
    WITHOUT_GUARD,
    Task,
    area_and_final,
    final,
    plot_band,
    print_settings,
    run,
    style_of,
    tune,
)

SHARED = {
    "steps": 4_000,
    "batch_size": 64,
    "network.hidden": [64],
    "dqn": {"warmup": 64, "train_every": 16, "updates": 8, "double": True, "loss": "mse"},
    "exploration.end": 0.1,
    "transfer": {"ratio": 8, "guard": True},
    "eval": {"every": 400, "episodes": 1},
}
SEARCH = {
    "lr": [1e-3, 1e-4, 3e-4, 3e-3],
    "dqn.target_every": [32, 16, 128],
    "exploration.start": [0.3, 0.1, 1.0],
    "transfer.exploration": [0.3, 0.1, 0.5],
    "transfer.correction.lr": [3e-4, 1e-4, 3e-3],
    "transfer.correction.shrinkage": [1.0, 0.01, 0.1],
    "transfer.darc_penalty": [1.0, 0.1, 0.01],
}
# A tie has to rule out a loss of this share of the rival's score.
TIE = 0.05
PRETRAINING = {"exploration": {"start": 1.0, "fraction": 0.5}, "batch_size": 128}


def task(title, settings, ratios, pretraining, **more):
    return Task(
        title,
        SHARED,
        SEARCH | {"transfer.density_ratio.method": ratios},
        modes=tuple(MODES),
        fixed=settings,
        pretraining=PRETRAINING | pretraining,
        started=tuple(mode for mode in MODES if mode != "none"),
        **more,
    )


TASKS = {
    "lake": task(
        "FrozenLake 8x8: slips 2 in 3, and 1 in 5 in the source",
        {"env.id": "FrozenLake8x8-v1", "gamma": 0.98, "transfer.source.kwargs.success_rate": 0.8},
        ["kernel", "classifier", "counts"],
        {
            "transfer.pretrain": 10_000,
            "transfer.ratio": 16,
            "transfer.exploration": 0.5,
            "lr": 2e-3,
        },
        tuning_seeds=(100, 101, 102),
    ),
    "taxi": task(
        "Taxi: slips 1 in 2, and 1 in 10 in the source",
        {
            "env": {"id": "Taxi-v4", "kwargs": {"is_rainy": True, "rainy_probability": 0.5}},
            "env.wrappers": ["trl_unlearn.envs:IgnoreActionMask"],
            "gamma": 0.95,
            "transfer.source.kwargs.rainy_probability": 0.9,
        },
        ["one", "classifier", "counts"],
        {"transfer.pretrain": 30_000, "transfer.ratio": 16, "lr": 2e-3},
        digits=3,
    ),
    "acrobot": task(
        "Acrobot: the source's links are half as heavy, and the first is half as long",
        {
            "env.id": "Acrobot-v1",
            "network.hidden": [64, 64],
            "dqn.loss": "huber",
            "eval.episodes": 3,
            "transfer.ratio": 2,
            "transfer.source.id": "trl_unlearn/ShiftedTask-v0",
            "transfer.source.kwargs": {
                "task": "Acrobot-v1",
                "physics": {"LINK_MASS_1": 0.5, "LINK_MASS_2": 0.5, "LINK_LENGTH_1": 0.5},
            },
        },
        ["one", "classifier", "kernel"],
        {"transfer.pretrain": 30_000, "transfer.ratio": 4, "dqn.target_every": 128},
        tag="eval/return",
        digits=0,
        tuning_seeds=(100, 101, 102),
    ),
}


def standing(results, ours):
    """Compare RWT with the best other mode, seed by seed, on the score that all were tuned for."""
    scores = {mode: (each.mean(1) + final(each)) / 2 for mode, (_, each) in results.items()}
    rival = max(set(MODES) - {"rwt"}, key=lambda mode: area_and_final(*results[mode]))
    lead = scores[ours] - scores[rival]
    low, high = lead.mean() - half_width(lead), lead.mean() + half_width(lead)
    is_close = low > -TIE * abs(scores[rival].mean())
    verdict = "best" if low > 0 else "behind" if high < 0 else "tied" if is_close else "undecided"
    return (
        f"{MODES.get(ours, ours)} is {verdict}: {with_interval(lead, 4)} against {MODES[rival]}\n"
    )


def report(task, axes):
    tuned = {mode: tune(task, mode) for mode in MODES}
    results = {mode: run(task, mode, own) for mode, own in tuned.items()}
    unguarded = tune(task, "rwt", UNGUARDED)
    results[WITHOUT_GUARD], rows = run(task, "rwt", unguarded, UNGUARDED), []
    for mode, (steps, values) in results.items():
        plot_band(axes, steps, values, MODES.get(mode, mode), **style_of(mode))
        scores = (with_interval(each, task.digits) for each in (final(values), values.mean(1)))
        rows.append([MODES.get(mode, mode), *scores])
    axes.set(title=task.title.partition(":")[0], xlabel="target steps", ylabel=task.tag, xlim=0)
    print_table([task.title, "final", "mean of curve"], rows)
    print(standing(results, "rwt"), standing(results, WITHOUT_GUARD), sep="")
    print_settings(task, tuned)
    print(WITHOUT_GUARD, unguarded, end="\n\n")


def main(names):
    figure, panels = plt.subplots(1, len(TASKS), figsize=(12, 3.4), layout="constrained")
    for (name, each), axes in zip(TASKS.items(), panels, strict=True):
        if name in names:
            report(each, axes)
    if set(TASKS) <= set(names):
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
        figure.savefig(PICTURES / "tasks.png", dpi=100)


if __name__ == "__main__":
    main(sys.argv[1:] or list(TASKS))
