"""Squared error of the sparse estimators and their dense baselines, each tuned alike.

python benchmarks/sparse.py
"""

import functools
import itertools
import json
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from common import PICTURES, config_of, digest, kept, print_table, with_interval

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.data.generated import feature_preferences, true_weights
from trl_unlearn.methods.reward.building import tuning
from trl_unlearn.methods.reward.plans import make_plan
from trl_unlearn.privacy.pair_gradients import LinearComparisons, differences
from trl_unlearn.privacy.units import PrivacyUnits
from trl_unlearn.rewards.learner import RewardLearner
from trl_unlearn.rewards.scorers import feature_scorer

TUNING_SEEDS, REPORTED_SEEDS, SWEEP_SEEDS = [100], range(10), range(5)


class Point(NamedTuple):
    n: int = 20_000
    epsilon: float = 1.0
    s: int = 10
    d: int = 2_000


SWEEPS: dict[str, list] = {
    "n": [2_500, 5_000, 20_000, 40_000],
    "epsilon": [0.25, 0.5, 1.0, 4.0],
    "s": [5, 10, 20, 40],
    "d": [200, 2_000, 8_000],
}
PAPER, LABEL, DENSE = (
    {"reward.estimator": "paper"},
    {"privacy.unit": "label"},
    {"reward.sparsity": None},
)
# The settings that name each method, and its 12 candidates.
SPARSE_GRID = {"lr": [4, 2, 8], "steps": [60, 10, 20, 40]}
METHODS = {
    "sample-DP, ours": ({}, SPARSE_GRID),
    "sample-DP, paper's": (PAPER, {"lr": [4, 6, 9], "steps": [1, 2, 3, 5]}),
    "dense DP-SGD": (
        PAPER | DENSE | {"steps": 30},
        {"lr": [0.1, 0.25, 0.6, 1.5, 3, 6], "privacy.clip": [8, 25]},
    ),
    "label-DP, ours": (LABEL, SPARSE_GRID),
    "label-DP, ours with delta 0": (LABEL | {"privacy.delta": 0}, SPARSE_GRID),
    "label-DP, paper's": (LABEL | PAPER, SPARSE_GRID),
    "dense randomised response": (
        LABEL | PAPER | DENSE | {"steps": 30},
        {"lr": np.geomspace(0.02, 8, 12).round(2).tolist()},
    ),
    "sparse, not private": ({"privacy.epsilon": None}, SPARSE_GRID),
}
RATES = {
    "sample-DP, ours": ("s/n + s²/(nε)²", lambda p: p.s / p.n + (p.s / (p.n * p.epsilon)) ** 2),
    "label-DP, paper's": ("s/n + s/(nε²)", lambda p: p.s / p.n + p.s / (p.n * p.epsilon**2)),
}


@functools.lru_cache(maxsize=2)
def problem(n, s, d, seed):
    truth = true_weights(seed, d, s)
    pairs = feature_preferences(seed, "train", n, n, truth)
    return truth, differences(torch.from_numpy(pairs.items), pairs.chosen, pairs.rejected)


def squared_error(point, settings, seed):
    """Train as `train` does, but in memory, so that the methods can share one data set."""

    def measure():
        truth, features = problem(point.n, point.s, point.d, seed)
        base = {"privacy.epsilon": point.epsilon, "reward.sparsity": point.s}
        base |= {"privacy.unit": "pair", "privacy.delta": min(1e-5, 0.1 / point.n)}
        base |= {"data.generate.pairs": point.n}
        config = config_of(RewardConfig, "reward_sparse", base, settings)
        plan = make_plan(config, config.privacy.unit, point.n, point.d, None)
        scorer = feature_scorer(point.d, [], seed)
        comparisons = LinearComparisons(scorer.head, features)
        units = PrivacyUnits.from_keys(np.arange(point.n))
        learner = RewardLearner(plan, scorer, comparisons, units, tuning(config, seed))
        for step in range(plan.steps):
            learner.update(step)
        return float(np.square(scorer.head.weight.detach().numpy()[0] - truth).sum())

    return kept(f"sparse-{digest(json.dumps([point, settings, seed]))}", measure)


def tune(d, fixed, grid):
    candidates = [
        dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())
    ]
    return min(
        candidates,
        key=lambda each: sum(
            squared_error(Point(d=d), fixed | each, seed) for seed in TUNING_SEEDS
        ),
    )


def errors(point, methods, seeds):
    """Return each method's squared error for each seed."""
    by_seed = [[squared_error(point, each, seed) for each in methods.values()] for seed in seeds]
    return dict(zip(methods, np.transpose(by_seed), strict=True))


def plot(tuned):
    methods = list(METHODS)
    figure, panels = plt.subplots(1, 4, figsize=(14, 4.2), sharey=True, layout="constrained")
    for axes, (name, values) in zip(panels, SWEEPS.items(), strict=True):
        points = [Point(**{name: value}) for value in values]
        found = [errors(point, tuned[point.d], SWEEP_SEEDS) for point in points]
        middle = points.index(Point())
        for method in methods:
            samples = np.array([each[method] for each in found]).T
            means = samples.mean(0)
            (line,) = axes.plot(values, means, marker="o", markersize=3, label=method)
            axes.fill_between(
                values, samples.min(0), samples.max(0), alpha=0.15, color=line.get_color()
            )
            if method in RATES:
                label, rate = RATES[method]
                scaled = [means[middle] * rate(point) / rate(Point()) for point in points]
                axes.plot(values, scaled, ":", color=line.get_color(), label=f"rate {label}")
        axes.set(xscale="log", yscale="log", xlabel=name)
        axes.set_xticks(values, [f"{value:,g}" for value in values])
        axes.set_xticks([], minor=True)
    panels[0].set_ylabel("squared error")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(PICTURES / "sparse.png", dpi=90)


def main():
    torch.set_num_threads(1)
    tuned, columns = {}, []
    for d in SWEEPS["d"]:
        tuned[d] = {name: fixed | tune(d, fixed, grid) for name, (fixed, grid) in METHODS.items()}
        print(f"d = {d}: {tuned[d]}\n")
        reported = tuned[d] | {"Sample-DP, pursuit, untuned": {}}
        columns.append(errors(Point(d=d), reported, REPORTED_SEEDS))
    rows = [[name, *(with_interval(each[name], 3) for each in columns)] for name in reported]
    print_table(["estimator", *(f"d = {d:,}" for d in SWEEPS["d"])], rows)
    plot(tuned)


if __name__ == "__main__":
    main()
