"""RWT against its baselines where the source's reward differs, each tuned by the same search.

python benchmarks/transfer.py [dqn] [tabular] [kernel] [cartpole]
"""

import dataclasses
import sys

import matplotlib.pyplot as plt
import numpy as np
from common import PICTURES, print_table, with_interval
from tuning import (
    GRID,
    MODES,
    UNGUARDED,
    WITHOUT_GUARD,
    Task,
    final,
    plot_band,
    print_settings,
    run,
    style_of,
    tune,
)

CARTPOLE = Task(
    "CartPole, shifted reward",
    "rwt_dqn_cartpole",
    {
        "lr": [3e-3, 5e-4, 1e-3],
        "network.dueling": [True, False],
        "dqn.double": [False, True],
        "dqn.n_step": [10, 5, 20],
        "dqn.target_every": [16, 8, 32],
        "exploration.end": [0.3, 0.15, 0.5],
        "transfer.correction.lr": [5e-2, 2e-2, 1e-1],
        "transfer.correction.per_action": [False, True],
    },
    tag="eval/return",
    digits=0,
    tuning_seeds=(100, 101, 102, 103),
    trials=16,
    score=lambda steps, values: values[:, steps > steps[-1] / 2].mean(),
)


def steps_to_reach(steps, values, level):
    """Return the first step at which the mean over seeds reaches `level`, or infinity."""
    reached = steps[values.mean(0) >= level]
    return reached[0] if len(reached) else np.inf


def resampled_range(steps, values, baseline):
    """Return a 95% bootstrap interval of `steps_to_reach` the baseline's final score."""
    rng = np.random.default_rng(0)
    draws = [
        steps_to_reach(
            steps,
            rng.choice(values, len(values)),
            final(rng.choice(baseline, len(baseline))).mean(),
        )
        for _ in range(2000)
    ]
    return np.quantile(draws, [0.025, 0.975], method="nearest")


def print_results(task, results):
    _, baseline = results["none"]
    level = final(baseline).mean()
    rows = []
    for name, (steps, values) in results.items():
        reached = [steps_to_reach(steps, values, level), *resampled_range(steps, values, baseline)]
        at, low, high = ("never" if np.isinf(step) else f"{step:,.0f}" for step in reached)
        scores = (with_interval(each, task.digits) for each in (final(values), values.mean(1)))
        rows.append([MODES.get(name, name), *scores, f"{at} ({low} to {high})"])
    title = f"{task.title}, {len(baseline)} seeds"
    print_table([title, "final", "mean of curve", "steps to target only's final"], rows)


def report(task):
    tuned = {mode: tune(task, mode) for mode in task.modes}
    results = {mode: run(task, mode, own) for mode, own in tuned.items()}
    if task is not CARTPOLE:
        results[WITHOUT_GUARD] = run(task, "rwt", tuned["rwt"], UNGUARDED)
    if task.started:
        both = dataclasses.replace(task, started=("rwt",))
        results["RWT from the same start"] = run(both, "rwt", tuned["rwt"])
    print_results(task, results)
    print_settings(task, tuned)
    return tuned, results


def cartpole():
    tuned, results = report(CARTPOLE)
    for mode, (steps, values) in results.items():
        _, further = run(CARTPOLE, mode, tuned[mode], seeds=range(10, 40))
        results[mode] = steps, np.concatenate([values, further])
    print_results(CARTPOLE, results)


def regrets(task, tuned):
    counted = dataclasses.replace(task, tag="train/regret")
    totals = [with_interval(run(counted, mode, own)[1][:, -1], 0) for mode, own in tuned.items()]
    print_table([task.title, *map(MODES.get, tuned)], [["regret", *totals]])


def main(names):
    figure, panels = plt.subplots(
        1, len(GRID), figsize=(12, 3.4), layout="constrained", sharey=True
    )
    for (name, task), axes in zip(GRID.items(), panels, strict=True):
        if name not in names:
            continue
        tuned, results = report(task)
        if name != "dqn":
            regrets(task, tuned)
        for mode, (steps, values) in results.items():
            plot_band(axes, steps, values, MODES.get(mode, mode), **style_of(mode))
        axes.axhline(final(results["none"][1]).mean(), color="grey", linestyle=":")
        axes.set(title=task.title, xlabel="target steps", xlim=0)
    if set(GRID) <= set(names):
        panels[0].set_ylabel("0 is random, 1 optimal")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
        figure.savefig(PICTURES / "transfer.png", dpi=100)
    if "cartpole" in names:
        cartpole()


if __name__ == "__main__":
    main(sys.argv[1:] or [*GRID, "cartpole"])
