"""RWT-DQN against target-only and pooled DQN, each tuned by the same random search.

python benchmarks/transfer.py [TASK...]
"""

import sys
from dataclasses import dataclass, field

import matplotlib.pyplot as plt
import numpy as np
from common import ROOT, curves, half_width, print_table, with_interval

MODES = {"rwt": "RWT-DQN", "none": "target only", "pool": "pooled"}
TRIALS = 16
TUNING_SEEDS = [100, 101, 102, 103]
REPORTED_SEEDS = list(range(10))
FINAL_EVALUATIONS = 3


@dataclass(frozen=True)
class Task:
    """`search` lists each key's values, the first guess first. `tuning` holds only while tuning."""

    title: str
    config: str
    tag: str
    digits: int
    search: dict
    source: dict = field(default_factory=dict)
    tuning: dict = field(default_factory=dict)
    further_seeds: range = range(0)


def grid(shift_kind):
    search = {
        "lr": [2e-3, 5e-4, 1e-3, 4e-3],
        "network.dueling": [False, True],
        "dqn.double": [False, True],
        "dqn.target_every": [32, 16, 64, 128],
        "exploration.end": [0.2, 0.05, 0.5, 1.0],
        "transfer.exploration": [1.0, 0.5],
        "transfer.correction.lr": [1e-2, 1e-3, 3e-3],
        "transfer.correction.shrinkage": [0.01, 0.0, 0.1, 1.0],
    }
    source = {"transfer.source.kwargs.shift_kind": shift_kind}
    another_grid = {"env.kwargs.task_seed": 100}
    title = f"Grid, {shift_kind} shift"
    return Task(title, "rwt_dqn_grid", "eval/optimality", 2, search, source, another_grid)


CARTPOLE_SEARCH = {
    "lr": [3e-3, 5e-4, 1e-3],
    "network.dueling": [True, False],
    "dqn.double": [False, True],
    "dqn.n_step": [10, 5, 20],
    "dqn.target_every": [16, 8, 32],
    "exploration.end": [0.3, 0.15, 0.5],
    "transfer.correction.lr": [5e-2, 2e-2, 1e-1],
    "transfer.correction.per_action": [False, True],
}
TASKS = {
    "structured": grid("structured"),
    "cartpole": Task(
        "CartPole, shifted reward",
        "rwt_dqn_cartpole",
        "eval/return",
        0,
        CARTPOLE_SEARCH,
        further_seeds=range(10, 40),
    ),
    "independent": grid("independent"),
}


def trials(task, mode):
    """The same draws for every mode, less the keys that the mode does not read."""
    unread = {"rwt": (), "pool": ("transfer.correction.",), "none": ("transfer.",)}[mode]
    rng = np.random.default_rng(0)
    for trial in range(TRIALS):
        drawn = {
            key: values[rng.integers(len(values)) if trial else 0]
            for key, values in task.search.items()
        }
        yield {key: value for key, value in drawn.items() if not key.startswith(unread)}


def run(task, mode, seeds, *settings):
    source = {} if mode == "none" else task.source
    return curves(task.tag, task.config, {"transfer.mode": mode, "seeds": seeds}, source, *settings)


def tune(task, mode):
    def late_score(settings):
        steps, values = run(task, mode, TUNING_SEEDS, task.tuning, settings)
        score = values[:, steps > steps[-1] / 2].mean()
        print(f"{task.title}, {mode}: {score:.3f} with {settings}", file=sys.stderr, flush=True)
        return score

    return max(trials(task, mode), key=late_score)


def final(values):
    return values[:, -FINAL_EVALUATIONS:].mean(1)


def steps_to_reach(steps, values, level):
    """The first step at which the mean over seeds is at `level`, or infinity."""
    reached = steps[values.mean(0) >= level]
    return reached[0] if len(reached) else np.inf


def resampled_range(steps, values, baseline):
    """A 95% bootstrap interval of `steps_to_reach` the baseline's final score."""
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
    for mode, (steps, values) in results.items():
        reached = [steps_to_reach(steps, values, level), *resampled_range(steps, values, baseline)]
        at, low, high = ("never" if np.isinf(step) else f"{step:,.0f}" for step in reached)
        scores = (with_interval(each, task.digits) for each in (final(values), values.mean(1)))
        rows.append([MODES[mode], *scores, f"{at} ({low} to {high})"])
    title = f"{task.title}, {len(baseline)} seeds"
    print_table([title, "final", "mean of curve", "steps to target only's final"], rows)


def plot(task, results, axes):
    for mode, (steps, values) in results.items():
        mean, spread = values.mean(0), half_width(values)
        axes.plot(steps, mean, label=MODES[mode])
        axes.fill_between(steps, mean - spread, mean + spread, alpha=0.2)
    _, baseline = results["none"]
    axes.axhline(final(baseline).mean(), color="grey", linestyle=":", label="target only's final")
    title = f"{task.title}, {len(baseline)} seeds"
    axes.set(title=title, xlabel="target steps", ylabel=task.tag, xlim=0)


def report(task, axes):
    tuned = {mode: tune(task, mode) for mode in MODES}
    results = {mode: run(task, mode, REPORTED_SEEDS, tuned[mode]) for mode in MODES}
    print_results(task, results)
    if task.further_seeds:
        for mode, (steps, values) in results.items():
            _, further = run(task, mode, list(task.further_seeds), tuned[mode])
            results[mode] = steps, np.concatenate([values, further])
        print_results(task, results)
    plot(task, results, axes)
    keys = [[key, *(tuned[mode].get(key, "") for mode in MODES)] for key in task.search]
    print_table(["tuned", *MODES.values()], keys)


def main(names):
    figure, panels = plt.subplots(
        1, len(names), figsize=(4 * len(names), 3.4), squeeze=False, layout="constrained"
    )
    for name, axes in zip(names, panels[0], strict=True):
        report(TASKS[name], axes)
    panels[0, 0].legend()
    if names == list(TASKS):
        figure.savefig(ROOT / "docs" / "transfer.png", dpi=100)


if __name__ == "__main__":
    main(sys.argv[1:] or list(TASKS))
