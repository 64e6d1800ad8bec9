"""The random search that tunes every transfer mode alike, and the tasks on the grid."""

import json
import logging
import sys
from dataclasses import dataclass, field, replace

import numpy as np
from common import RESULTS, as_tuned, curves, digest, half_width, print_table

import trl_unlearn
from trl_unlearn.configs.loading import load_config

MODES = {
    "rwt": "RWT",
    "none": "target only",
    "pool": "pooled",
    "finetune": "fine-tuned",
    "darc": "DARC",
}
COLOURS = {mode: f"C{at}" for at, mode in enumerate(MODES)}
WITHOUT_GUARD, UNGUARDED = "RWT without the guard", {"transfer.guard": False}
REPORTED_SEEDS = list(range(10))
FINAL_EVALUATIONS = 3
READ_ONLY_BY = {
    "transfer.correction.": {"rwt"},
    "transfer.density_ratio.": {"rwt", "darc"},
    "transfer.darc_penalty": {"darc"},
    "transfer.exploration": {"rwt", "darc", "pool"},
}

logging.disable(logging.WARNING)


def final(values):
    return values[:, -FINAL_EVALUATIONS:].mean(1)


def area_and_final(steps, values):
    return (values.mean() + final(values).mean()) / 2


@dataclass(frozen=True)
class Task:
    """A task to tune on. `search` lists each key's values, with the first guess first.

    `tuning` applies only while tuning. The modes in `started` begin from a network trained with
    `pretraining`. A mode in `second_search` gets as many trials again, with those values instead.
    """

    title: str
    config: str | dict
    search: dict
    modes: tuple = ("rwt", "none", "pool")
    tag: str = "eval/optimality"
    digits: int = 2
    fixed: dict = field(default_factory=dict)
    tuning: dict = field(default_factory=dict)
    tuning_seeds: tuple = (100, 101)
    trials: int = 8
    score: object = area_and_final
    pretraining: dict = field(default_factory=dict)
    started: tuple = ()
    second_search: dict = field(default_factory=dict)


def reads(mode, key):
    return all(mode in modes for start, modes in READ_ONLY_BY.items() if key.startswith(start))


def trials(task, mode):
    """Yield the same draws for every mode. A key that the mode ignores keeps its first value."""
    rng = np.random.default_rng(0)
    for trial in range(task.trials):
        drawn = {key: rng.integers(len(each)) if trial else 0 for key, each in task.search.items()}
        yield {key: task.search[key][at if reads(mode, key) else 0] for key, at in drawn.items()}


def start_for(task, *settings):
    """Return the pretrained run to start from: one per network and source, whatever the trial."""
    tried = load_config(task.config, task.fixed, *settings).model_dump()
    same = {"env": tried["env"], "network": tried["network"]}
    same["transfer.source"] = tried["transfer"]["source"]
    only_the_start = {"transfer.mode": "finetune", "steps": 1, "eval.every": 0, "device": "cpu"}
    first_guess = next(trials(task, "finetune"))
    layers = [task.fixed, first_guess, same, task.pretraining, only_the_start]
    config = as_tuned(task.config, *layers).model_dump()
    folder = RESULTS / f"start-{digest(json.dumps(config))}"
    if folder.exists():
        return str(trl_unlearn.resume(folder))
    return str(trl_unlearn.train(config, out=folder))


def run(task, mode, *settings, seeds=REPORTED_SEEDS):
    start = {"transfer.start": start_for(task, *settings)} if mode in task.started else {}
    chosen = {"transfer.mode": mode, "seeds": list(seeds)}
    return curves(task.tag, task.config, task.fixed, chosen, start, *settings)


def tune(task, mode, *fixed):
    def score(settings):
        found = task.score(*run(task, mode, task.tuning, settings, *fixed, seeds=task.tuning_seeds))
        print(f"{task.title}, {mode}: {found:.3f} with {settings}", file=sys.stderr, flush=True)
        return found

    searches = [task]
    if mode in task.second_search:
        searches.append(replace(task, search=task.search | task.second_search[mode]))
    return max((each for search in searches for each in trials(search, mode)), key=score)


def print_settings(task, tuned):
    rows = [
        [key, *(own[key] if reads(mode, key) else "" for mode, own in tuned.items())]
        for key in task.search
    ]
    print_table(["tuned", *map(MODES.get, tuned)], rows)


def style_of(name):
    """Return a curve's colour and line style. Variants of RWT share its colour."""
    line = "-" if name in MODES else ":" if name == WITHOUT_GUARD else "--"
    return {"color": COLOURS.get(name, COLOURS["rwt"]), "ls": line}


def plot_band(axes, at, values, label, **style):
    mean, spread = values.mean(0), half_width(values)
    (line,) = axes.plot(at, mean, label=label, **style)
    axes.fill_between(at, mean - spread, mean + spread, alpha=0.15, color=line.get_color())


ANOTHER_GRID = {"env.kwargs.task_seed": 100}
# The score is exact, and needs no episodes.
ONE_EPISODE = {"eval.episodes": 1}
PLANNER_SEARCH = {
    "planner.ridge": [0.1, 0.01, 1.0],
    "planner.bonus": [0.1, 0.0, 0.03, 0.3],
    "transfer.correction.ridge": [0.1, 1.0, 0.01],
    "transfer.correction.bonus": [0.1, 0.0, 0.3],
}
GRID = {
    "dqn": Task(
        "DQN",
        "rwt_dqn_grid",
        {
            "lr": [6e-3, 1e-3, 2e-3, 4e-3],
            "network.hidden": [[256], [128, 128]],
            "dqn.double": [False, True],
            "dqn.target_every": [8, 16, 32, 64],
            "exploration.start": [1.0, 0.5],
            "exploration.end": [0.2, 0.05, 0.5],
            "transfer.correction.lr": [2e-3, 1e-3, 5e-3],
            "transfer.correction.shrinkage": [0.0, 0.01],
        },
        modes=("rwt", "none", "pool", "finetune"),
        fixed=ONE_EPISODE,
        tuning=ANOTHER_GRID,
        pretraining={"transfer.pretrain": 2_000, "lr": 4e-3},
        started=("finetune",),
        second_search={
            "finetune": {
                "lr": [1e-3, 1e-4, 3e-4, 2e-3],
                "exploration.start": [0.2, 0.5],
                "exploration.end": [0.2, 0.05, 0.1],
            }
        },
    ),
    "tabular": Task(
        "Table",
        "rwt_tabular_grid",
        PLANNER_SEARCH | {"exploration.end": [0.2, 0.05, 0.5], "exploration.start": [1.0, 0.5]},
        fixed=ONE_EPISODE,
        tuning=ANOTHER_GRID,
    ),
    "kernel": Task(
        "Kernel",
        "rwt_kernel_grid",
        PLANNER_SEARCH,
        fixed=ONE_EPISODE,
        tuning=ANOTHER_GRID,
    ),
}
