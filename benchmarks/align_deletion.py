"""What forgetting a person, and privacy for each, cost an agent from a log and a simulator.

python benchmarks/align_deletion.py [returns] [costs] [in_a_row] [privacy] [shards]
    [learned_model] [plot]

Each person plays 50 random steps in the target, from where the last one stopped. The agent gets
that log and the stock simulator, and never sees the target.
"""

import functools
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from align import TASKS, random_return
from common import (
    PICTURES,
    RESULTS,
    config_of,
    digest,
    kept,
    print_table,
    run_parts,
    with_interval,
)

import trl_unlearn
from trl_unlearn.alignment.people import compare_people, rows_for_each
from trl_unlearn.alignment.rounding import round_gap
from trl_unlearn.configs.agents import ActingConfig
from trl_unlearn.configs.aligned import AlignedConfig
from trl_unlearn.core.people import Forgotten
from trl_unlearn.methods.aligned.calibration import fit_people, rounded_calibration, survey
from trl_unlearn.methods.aligned.task import AlignedTask
from trl_unlearn.methods.lookup import training_context
from trl_unlearn.methods.user_objects import UserObjects

NAMES, PEOPLE, ROWS_EACH = ("Pendulum", "Acrobot"), 2_000, 50
SEEDS, OFFSETS, EPISODES = [0, 1, 2], 100, 30


def log_of(name, people):
    """Return the CSV file of this many people's random play in a target."""
    if (path := RESULTS / f"people-{name}-{people}.csv").exists():
        return path
    task, lines = TASKS[name], list[list]()
    env = UserObjects().target_maker(config_of(ActingConfig, task.config, task.settings))()
    env.action_space.seed(0)
    seen, episode = env.reset(seed=0)[0], 0
    for row in range(people * ROWS_EACH):
        reached, reward, ended, cut, _ = env.step(action := env.action_space.sample())
        taken, person = np.ravel(action)[0], f"p{row // ROWS_EACH}"
        lines.append([person, episode, *seen, taken, reward, *reached, int(ended)])
        seen, episode = (env.reset()[0] if ended or cut else reached), episode + (ended or cut)
    inputs = [f"obs_{at}" for at in range(len(seen))]
    header = ["user_id", "episode", *inputs, "action", "reward", *(f"next_{n}" for n in inputs)]
    RESULTS.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in [[*header, "terminated"], *lines]))
    return path


def settings(name, people):
    return {"data.path": str(log_of(name, people)), "transfer.source.id": TASKS[name].source}


def agent_returns(name, people=PEOPLE, more=None, config="exact_aligned"):
    """Train, and return each seed's return in the target."""
    task = TASKS[name]
    own = (
        settings(name, people) if config == "exact_aligned" else {"data.path": log_of(name, people)}
    )

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            run = trl_unlearn.train(config, own, more or {}, {"seeds": SEEDS}, out=folder)
            target = {"env": task.target | {"id": task.source}}
            return [r["return"] for r in trl_unlearn.eval(run, target, episodes=EPISODES)["runs"]]

    return np.array(kept(f"aligned-{digest(str((name, people, more, config)))}", measure))


def unrounded(name, people=PEOPLE):
    return agent_returns(name, people, {"unlearning.rounding_error": 0})


def loss(name, found, best):
    """Return how far `found` is under `best`, where that is 1 and random play is 0."""
    task = TASKS[name]
    return (best - found) / (best.mean() - random_return(task.config, task.settings))


def returns():
    rows = []
    for name in NAMES:
        found, best = agent_returns(name), unrounded(name)
        shown = with_interval(best, 0), with_interval(found, 0)
        rows.append([name, *shown, with_interval(loss(name, found, best), 3)])
    print_table(["task", "unrounded", "rounded", "score lost"], rows)


def learned_model():
    found = with_interval(agent_returns("LunarLander"), 0)
    print(f"LunarLander, whose state cannot be set: {found}\n")


def opened(name, people, cleanup):
    config = config_of(AlignedConfig, "exact_aligned", settings(name, people))
    return AlignedTask.open(training_context([config], UserObjects(), Forgotten(), cleanup))


def retraining(name, people=PEOPLE, tried=None):
    """Fit the gap again without each person, and see under which offsets its rounding changes.

    Returns each offset's true share of the people, and the share that a run would announce.
    """

    def measure():
        with ExitStack() as cleanup:
            task = opened(name, people, cleanup)
            source, keys = survey(task, 0), task.config.unlearning
            compared = compare_people(
                source, task.log, task.config.gamma, 0, rows_for_each(people, 0)
            )
        limits, owners = (keys.retrain_share, keys.rounding_error), compared.owners

        def gaps(own):
            fit, outputs, _ = fit_people(source, own)
            return [round_gap(fit, outputs, *limits, offset) for offset in range(OFFSETS)]

        whole, changed = gaps(compared), []
        for person in range(tried or people):
            rest = compared._replace(
                counts=np.delete(compared.counts, person),
                is_second=compared.is_second[owners != person],
                rows=compared.rows.at(owners != person),
            )
            changed.append(
                [not a.gap.equals(b.gap) for a, b in zip(whole, gaps(rest), strict=True)]
            )
        announced = [each.is_decisive.mean() for each in whole]
        return {"true": np.mean(changed, 0).tolist(), "announced": announced}

    found = kept(f"retraining-{name}-{people}-{tried}", measure)
    return np.array(found["true"]), np.array(found["announced"])


def timings(name, people=PEOPLE):
    """Return the CPU seconds of training, of a deletion's fit, and of 100 whole requests."""

    def measure():
        with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
            started = time.process_time()
            run = trl_unlearn.train(
                "exact_aligned", settings(name, people), out=Path(folder, "run")
            )
            found: dict = {
                "training": time.process_time() - started,
                "requests": [],
                "retrained": [],
            }
            task = opened(name, people, cleanup)
            known = rounded_calibration(task, 0, survey(task, 0))
            started = time.process_time()
            for person in range(20):
                rest = replace(task).without(frozenset([f"p{person}"]))
                rounded_calibration(rest, 0, known.source, known.compared)
            found["fit"] = (time.process_time() - started) / 20
            for person in range(100):
                started = time.process_time()
                receipt = trl_unlearn.forget(run, f"p{person}")
                found["requests"].append(time.process_time() - started)
                found["retrained"].append(receipt["cost"]["seeds_retrained"])
        return found

    return kept(f"aligned-timings-{name}-{people}", measure)


def costs():
    rows = []
    for name in NAMES:
        (true, announced), times = retraining(name, tried=500), timings(name)
        fit = times["fit"] / times["training"]
        tail = (f"{np.quantile(true, level):.1%}" for level in (0.5, 0.9, 1))
        shares = f"{with_interval(100 * true, 2)}%", f"{announced.mean():.2%}", " / ".join(tail)
        seconds = f"{times['fit']:.2f} s of {times['training']:.0f} s"
        rows.append([name, *shares, seconds, f"{with_interval(100 * (true + fit), 2)}%"])
    header = ["task", "retrained", "announced", "median / 90% / worst offset", "fit", "mean cost"]
    print_table(header, rows)


def in_a_row():
    rows = []
    for name in NAMES:
        times = timings(name)
        total, usual = sum(times["requests"]), np.median(times["requests"])
        rows.append(
            [name, sum(times["retrained"]), f"{usual:.2f} s", f"{total / times['training']:.2f}"]
        )
    print_table(["100 requests", "retrained", "a usual `forget`", "all, in trainings"], rows)


def privacy():
    rows = []
    for name in NAMES:
        found, best = agent_returns(name, 500, {"privacy.epsilon": 1}), unrounded(name, 500)
        shown = with_interval(best, 0), with_interval(found, 0)
        rows.append([name, *shown, with_interval(loss(name, found, best), 3)])
    print_table(["500 people", "no privacy", "epsilon 1", "score lost"], rows)


@functools.cache
def sharded(name):
    """Return the returns of `exact_logged` on the same log, and its mean share of the updates."""

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            run = trl_unlearn.train("exact_logged", data=log_of(name, PEOPLE), out=folder)
            spent = [trl_unlearn.forget(run, f"p{person}")["cost"] for person in range(8)]
        return float(np.mean([each["updates"] / each["updates_to_retrain"] for each in spent]))

    return agent_returns(name, config="exact_logged"), kept(f"aligned-shards-{name}", measure)


def shards():
    rows = [[name, with_interval(sharded(name)[0], 0), f"{sharded(name)[1]:.1%}"] for name in NAMES]
    print_table(["8 shards of IQL", "return", "mean share of the updates"], rows)


def plot():
    """Draw the cost against the number of people, and against the return."""
    figure, (by_people, by_return) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    counts = [125, 500, PEOPLE]
    for name, colour in zip(NAMES, ("C0", "C1"), strict=True):
        fit, best = timings(name)["fit"] / timings(name)["training"], unrounded(name)
        spent = [retraining(name, n, min(n, 500))[0].mean() + fit for n in counts]
        by_people.loglog(counts, spent, "o-", color=colour, label=name)
        points = {
            "rounded": (spent[-1], agent_returns(name)),
            "unrounded": (1, best),
            "shards": sharded(name)[::-1],
        }
        for (label, (cost, found)), marker in zip(points.items(), "os^", strict=True):
            score = 1 - loss(name, found, best).mean()
            by_return.semilogx(cost, score, marker, color=colour, label=f"{name}, {label}")
    by_people.set_xticks(counts, [f"{n:,}" for n in counts])
    by_people.set_xticks([], minor=True)
    by_people.axhline(0.01, color="gray", linestyle=":")
    by_people.set(xlabel="people", ylabel="mean cost, as a share of retraining")
    by_return.set(xlabel="mean cost, as a share of retraining", ylabel="score (0 is random)")
    by_people.legend()
    by_return.legend(fontsize="small")
    figure.savefig(PICTURES / "align_deletion.png", dpi=90)


if __name__ == "__main__":
    run_parts([returns, costs, in_a_row, privacy, shards, learned_model, plot], sys.argv[1:])
