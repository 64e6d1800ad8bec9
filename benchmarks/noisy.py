"""What rho costs the noisy learner in regret and in people, and what it saves in replays.

python benchmarks/noisy.py [river] [hills] [costs]

Run `costs` while nothing else runs.
"""

import copy
import functools
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from common import (
    PICTURES,
    kept_run,
    last_metrics,
    measured_command,
    print_table,
    run_parts,
    with_interval,
)

import trl_unlearn
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.methods.noisy.unlearn import NoisyRevision
from trl_unlearn.store.opening import open_run

RHOS, DELETIONS, TUNING_SEED = (0.01, 0.03, 0.1, 0.3, 0.6), 400, 100
BONUSES = [f"planner.sampling_bonus={each} planner.noise_bonus={each}" for each in (1, 0.3, 3)]
# Each variant's settings, and its three trials.
VARIANTS = {
    "Tree": ("", BONUSES),
    "Tree, counts by step": ("planner.by_step=true", BONUSES),
    "Epochs": ("unlearning.release=epochs", [f"unlearning.leaf={n}" for n in (512, 1024, 2048)]),
    "Plain UCB-VI": ("unlearning.rho=null", BONUSES),
}
PEOPLE = (7_500, 15_000, 30_000, 60_000)
HILL_TRIALS = [(releases, codes) for releases in (3, 6) for codes in (32, 64)]


def mean_deletion(run):
    """Return the mean share of episodes that one deletion from the finished run replays."""
    with ExitStack() as cleanup:
        context: Any = StoredRun(*open_run(run)).contexts(cleanup)[0]
        learner = NoisyRevision(context)._learner
    rng, leaf, shares = np.random.default_rng(0), learner.settings.leaf, []
    for number in range(1, len(learner.sums.nodes) + 1):
        learner.sums._leaf(number)
    for place in rng.integers(learner.played, size=DELETIONS):
        sums, own = copy.copy(learner.sums), learner.episodes.between(place, place + 1)
        sums.nodes, sums._leaves, saved = list(sums.nodes), dict(sums._leaves), copy.deepcopy(own)
        last = sums.delete({int(place) // leaf + 1}, functools.partial(own.erase, [0]), rng)
        shares.append(0 if last is None else 1 - last * leaf / learner.played)
        for column, values in zip(own, saved, strict=True):
            column[:] = values
    return float(np.mean(shares))


def river_figures(run):
    metrics = last_metrics(run)
    return {
        "value": metrics["eval/value_share"],
        "regret": metrics["train/regret_share"],
        "deletion": mean_deletion(run),
    }


def river_runs(settings, seeds):
    runs = [
        kept_run(river_figures, "exact_riverswim", settings.split(), f"seed={seed}")
        for seed in seeds
    ]
    return {name: np.array([run[name] for run in runs]) for name in runs[0]}


def river():
    rows, chosen = [], {}
    for title, (settings, trials) in VARIANTS.items():
        best = min(trials, key=lambda t: river_runs(f"{settings} {t}", [TUNING_SEED])["regret"][0])
        chosen[title] = f"{settings} {best}"
        found = river_runs(chosen[title], range(10))
        figures = (with_interval(found[name], 3) for name in ("value", "regret", "deletion"))
        rows.append([title, *figures, best])
    found = river_runs("", range(10))
    rows.append(
        ["As bundled", *(with_interval(found[n], 3) for n in ("value", "regret", "deletion")), ""]
    )
    print_table(["learner", "final value", "regret", "a deletion", "chosen"], rows)

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    plain = river_runs(chosen["Plain UCB-VI"], range(10))
    sweeps = {
        title: [river_runs(f"{chosen[title]} unlearning.rho={rho}", range(3)) for rho in RHOS]
        for title in ("Tree", "Epochs")
    }
    labels = {"regret": "regret / optimal total", "deletion": "episodes replayed / all episodes"}
    for plot, (name, label) in zip(axes, labels.items(), strict=True):
        for title, sweep in sweeps.items():
            values = np.array([each[name] for each in sweep])
            plot.plot(RHOS, values.mean(1), "o-", label=title)
            plot.fill_between(RHOS, values.min(1), values.max(1), alpha=0.2)
        plot.axhline(plain[name].mean(), color="grey", linestyle=":", label="Plain UCB-VI")
        plot.set(xscale="log", yscale="log", xlabel="rho", ylabel=label)
    axes[0].legend()
    figure.savefig(PICTURES / "rho.png", dpi=110)


def held_out_return(run):
    return {"return": trl_unlearn.eval(run, episodes=1000)["return"]}


def hill_return(people, rho, trial, seed):
    releases, codes = trial
    settings = {
        "steps": people * 10,
        "seed": seed,
        "eval.every": 0,
        "encoder.codes": codes,
        "unlearning": {"rho": rho, "leaf": people // releases} | ({} if rho else {"clip": None}),
    }
    return kept_run(held_out_return, "exact_hills", settings)["return"]


def hills():
    env, rng, random = gym.make("trl_unlearn/TwoHills-v0"), np.random.default_rng(0), 0.0
    for seed in range(10_000):
        env.reset(seed=seed)
        random += sum(float(env.step(action)[1]) for action in rng.integers(4, size=10)) / 10_000
    rows = []
    for people in PEOPLE:
        returns, chosen = [], []
        for rho in (0.1, None):
            best = max(HILL_TRIALS, key=lambda trial: hill_return(people, rho, trial, TUNING_SEED))
            returns.append(np.array([hill_return(people, rho, best, seed) for seed in range(10)]))
            chosen.append(best)
        scaled = (returns[0] - random) / (returns[1].mean() - random)
        means = (with_interval(each, 2) for each in returns)
        rows.append([f"{people:,}", *means, with_interval(scaled, 3), chosen])
    print(f"Random play: {random:.2f}")
    print_table(["people", "rho 0.1", "noiseless", "scaled", "releases and codes"], rows)


def costs():
    with tempfile.TemporaryDirectory() as run:
        for command in (
            ["train", "exact_riverswim", "--out", run],
            ["forget", run, "--user", 1000],
        ):
            result, seconds, peak = measured_command(*command)
            print(
                f"{command[0]}: {seconds:.0f} s, {peak:.0f} MB", result.get("episodes_replayed", "")
            )


if __name__ == "__main__":
    run_parts([river, hills, costs], sys.argv[1:])
