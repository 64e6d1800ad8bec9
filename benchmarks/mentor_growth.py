"""How the paper's regret and queries grow with the run, and a gate's time with its memory.

python benchmarks/mentor_growth.py [paper] [gate]
"""

import sys
import time

import matplotlib.pyplot as plt
import numpy as np
from common import PICTURES, half_width, kept_run, last_metrics, print_table, run_parts

from trl_unlearn.agents.mentor.gate import Gate
from trl_unlearn.store.opening import read_whole_model
from trl_unlearn.store.run_folder import RunFolder

LENGTHS, DIMS, SEEDS = [500, 2_000, 8_000, 32_000], (1, 2, 4), list(range(10))
TAGS = {"regret": "mentor/regret", "queries": "mentor/queries", "falls": "safety/catastrophes"}


def totals(run):
    metrics = [last_metrics(run / f"seed_{seed}") for seed in SEEDS]
    models = [read_whole_model(RunFolder(run).of_seed(seed)) for seed in SEEDS]
    remembered = {"the gate's": [len(model["gate"]["actions"]) for model in models]}
    return {name: [own[tag] for own in metrics] for name, tag in TAGS.items()} | remembered


def exponent(values):
    """Fit the growth exponent of the mean of `[seeds, lengths]`, with a 95% bootstrap interval."""

    def slope(some):
        return np.polyfit(np.log(LENGTHS), np.log(some.mean(0)), 1)[0]

    draws = np.random.default_rng(0).choice(values, (2000, len(values)))
    low, high = np.quantile(list(map(slope, draws)), [0.025, 0.975])
    return f"{slope(values):.2f} ({low:.2f} to {high:.2f})"


def paper():
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    rows = []
    for at, dims in enumerate(DIMS):
        settings = {"env.kwargs.dims": dims, "seeds": SEEDS, "eval.every": 0}
        runs = [kept_run(totals, "ask_for_help_paper", settings, {"steps": n}) for n in LENGTHS]
        found = {name: np.array([run[name] for run in runs]).T for name in [*TAGS, "the gate's"]}
        bound = (2 * dims + 1) / (2 * dims + 2)
        for axes, name in zip(panels, ("regret", "queries"), strict=True):
            mean = found[name].mean(0)
            axes.errorbar(
                LENGTHS, mean, half_width(found[name]), color=f"C{at}", label=f"n = {dims}"
            )
            axes.loglog(LENGTHS, mean[0] * (np.array(LENGTHS) / LENGTHS[0]) ** bound, f"C{at}:")
            axes.set(title=name, xlabel="T (dotted: the slope of the bound)")
        fitted = (exponent(found[name]) for name in ("regret", "queries", "the gate's"))
        rows.append([dims, f"{bound:.2f}", *fitted, int(found["falls"].sum())])
    panels[1].legend()
    figure.savefig(PICTURES / "mentor.png", dpi=100)
    print_table(
        ["n", "the bound", "regret", "queries", "the gate's alone", "falls in 40 runs"], rows
    )


def microseconds(states, dims):
    """Time a gate's decision: the median of 5 passes over 2,000, about half of which ask.

    The states are added one at a time, as in a run, so some are not yet in the search tree.
    """
    rng = np.random.default_rng(0)
    seen, asked = rng.random((states, dims)), rng.random((2_000, dims))
    gate = Gate(seen[:0], np.zeros(0, int), np.eye(dims), 1.0)
    for each in seen:
        gate.remember(each, 0)
    nearest = [np.linalg.norm(seen - each, axis=1).min() for each in asked[:50]]
    gate.radius, passes = np.median(nearest), []
    for _ in range(5):
        start = time.perf_counter()
        for each in asked:
            gate.allows(each, 0)
        passes.append((time.perf_counter() - start) / len(asked) * 1e6)
    return np.median(passes)


def gate():
    rows = []
    for dims in (2, 4, 8, 16):
        few, many = (microseconds(states, dims) for states in (1_000, 100_000))
        rows.append([dims, f"{few:.0f} µs", f"{many:.0f} µs", f"{many / few:.1f}"])
    print_table(["dimensions", "1,000 states", "100,000", "ratio"], rows)


if __name__ == "__main__":
    run_parts([paper, gate], sys.argv[1:])
