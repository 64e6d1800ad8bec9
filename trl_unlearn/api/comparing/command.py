"""The `compare` command: one metric across runs, with intervals over their seeds."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trl_unlearn.api.comparing import output
from trl_unlearn.api.comparing.experiments import Experiment, Seed, differing_keys, find_experiments
from trl_unlearn.core.errors import UserError, suggestion
from trl_unlearn.ops.curves import aligned
from trl_unlearn.ops.intervals import CONFIDENCE, RESAMPLES, bootstrap_interval, interquartile_mean
from trl_unlearn.store.events import read_curve

RunPath = str | os.PathLike[str]
Row = dict[str, Any]

ESTIMATED = "eval/estimated_return"
# The default is the first that every run has.
DEFAULT_METRICS = (
    *("eval/return", ESTIMATED, "eval/accuracy", "eval/rmse"),
    *("train/return", "train/accuracy", "train/rmse"),
    "mentor/query_rate",  # A task without resets has no return.
    "train/elbo",
)
TASK_KEYS = ("env.", "data.path", "data.test_", "data.target", "data.generate")
MAX_POINTS = 200
ENOUGH_SEEDS = 10


def compare(
    *runs: RunPath | Iterable[RunPath],
    metric: str | None = None,
    step: int | None = None,
    separate: bool = False,
    out: RunPath | None = None,
) -> dict[str, Any]:
    """Compare runs by a metric's interquartile mean over seeds, with a bootstrap interval.

    Each of `runs` is a run or a sweep, or a list of them. Runs that differ only in their seeds
    make one row, unless `separate`. The figures are the last ones, or the last up to `step`.
    `out` is a folder for the plot, CSV and JSON, or one such file.

    Returns the `metric`, `notes` on how to read it, the `files` written, and `rows`: each has a
    `name`, `iqm`, `low`, `high`, `step`, `finished`, its `seeds` and its `curve`.
    """
    listed = ([each] if isinstance(each, str | os.PathLike) else each for each in runs)
    if not (paths := [Path(path).expanduser() for each in listed for path in each]):
        raise UserError("name at least one run to compare")
    if step is not None and not (isinstance(step, int) and step > 0):
        raise UserError(f"step should be a whole number, 1 or more, not {step!r}")
    files = [] if out is None else output.plan(Path(out).expanduser())

    notes: list[str] = []
    experiments = _started(find_experiments(paths, separate, notes), notes)
    metric = _default_metric(experiments, notes) if metric is None else _known(metric, experiments)
    rows = [_row(each, metric, step, notes) for each in experiments]
    if not any(row["seeds"] for row in rows):
        advice = ": too few are held out, or the agents are too unlike their log" * (
            metric == ESTIMATED
        )
        until = f" by step {step:,}" if step else ""
        raise UserError(f"no run has a finite {metric}{until}{advice}")
    result = {
        "metric": metric,
        "confidence": CONFIDENCE,
        "resamples": RESAMPLES,
        "unit": " or ".join(sorted({each.config.step_unit for each in experiments})),
        "rows": rows,
        "notes": notes + _cautions(experiments, rows, metric),
    }
    output.write(result, files)
    return result | {"files": [str(path) for path in files]}


def _started(experiments: Sequence[Experiment], notes: list[str]) -> list[Experiment]:
    started = []
    for each in experiments:
        seeds = [seed for seed in each.seeds if seed.summary.get("metrics")]
        if not seeds:
            notes.append(f"{each.name} is left out: it has saved no figures yet.")
            continue
        if lacking := len(each.seeds) - len(seeds):
            notes.append(f"{each.name} leaves out seeds that have saved no figures: {lacking}.")
        started.append(replace(each, seeds=seeds))
    if not started:
        raise UserError("no run has saved any figures yet: `resume` trains one")
    return started


def _tags(experiment: Experiment) -> set[str]:
    tags = {tag for seed in experiment.seeds for tag in seed.summary["metrics"]}
    # A run that was measured on held-out people keeps its row, even if they gave no estimate.
    return tags | ({ESTIMATED} if "eval/logged_return" in tags else set())


def _is_agent(experiment: Experiment) -> bool:
    return "env.id" in experiment.settings


def _is_finished(experiment: Experiment) -> bool:
    return all(seed.summary["finished"] for seed in experiment.seeds)


def _default_metric(experiments: Sequence[Experiment], notes: list[str]) -> str:
    """Choose a metric that all runs have, ignoring any that stopped before an evaluation."""
    deciding = [
        each
        for each in experiments
        if _is_finished(each) or any(tag.startswith("eval/") for tag in _tags(each))
    ]
    shared = set.intersection(*map(_tags, deciding or experiments))
    # Each method has its own loss, and an agent's says nothing of how well it acts.
    has_agents = any(map(_is_agent, experiments))
    share_a_loss = len({each.settings["method"] for each in experiments}) == 1 and not has_agents
    usual = (*DEFAULT_METRICS, *["train/loss"] * share_a_loss)
    if (metric := next((tag for tag in usual if tag in shared), None)) is None:
        choice = f"all have {', '.join(sorted(shared))}" if shared else "they have no tag in common"
        advice = "train agents with env.id or data.test_share, or " * has_agents
        raise UserError(
            f"these runs share no return, accuracy or RMSE: {advice}choose a --metric; {choice}"
        )
    if metric.startswith("train/"):
        notes.append(f"Not every run was evaluated, so this is {metric}, a figure from training.")
    return metric


def _known(metric: str, experiments: Sequence[Experiment]) -> str:
    tags = sorted(set.union(*map(_tags, experiments)))
    if metric not in tags:
        hint = suggestion(metric, tags, 0.8) or f"; they have {', '.join(tags)}"
        raise UserError(f"no run has the metric {metric!r}{hint}")
    return metric


def _row(experiment: Experiment, metric: str, step: int | None, notes: list[str]) -> Row:
    """Build an experiment's row. If a seed is unfinished, all are read at the slowest's step."""
    name, is_finished = experiment.name, _is_finished(experiment)
    reached = min(seed.summary["step"] for seed in experiment.seeds)
    until = min(step or math.inf, math.inf if is_finished else reached)
    if not is_finished:
        notes.append(f"{name} is unfinished: it has saved step {reached:,}.")
    curves = [(seed, _curve(seed, metric, until)) for seed in experiment.seeds]
    curves = [(seed, curve) for seed, curve in curves if curve]
    row = {"name": name, "method": experiment.settings["method"], "finished": is_finished}
    if lacking := len(experiment.seeds) - len(curves):
        some = f" for {lacking} of its {len(experiment.seeds)} seeds" if curves else ""
        notes.append(f"{name} has no {metric}{some}" + (f" by step {step:,}." if step else "."))
    if not curves:
        return row | dict.fromkeys(("step", "iqm", "low", "high", "curve")) | {"seeds": []}

    steps, values = aligned([curve for _, curve in curves], MAX_POINTS)
    low, high = bootstrap_interval(values) or [np.full(len(steps), None)] * 2
    columns = {"step": steps, "iqm": interquartile_mean(values), "low": low, "high": high}
    curve = {key: column.tolist() for key, column in columns.items()}
    seeds = [
        {"seed": seed.number, "run": str(seed.folder.path), "value": last}
        for (seed, _), last in zip(curves, values[:, -1].tolist(), strict=True)
    ]
    last = {key: column[-1] for key, column in curve.items()}
    return row | last | {"seeds": seeds, "curve": curve}


def _curve(seed: Seed, metric: str, until: float) -> dict[int, float]:
    """Read a seed's finite values. Return none if the last is not finite, so as not to hide it."""
    if (last := seed.summary["metrics"].get(metric)) is None:
        return {}
    curve, saved = read_curve(seed.folder.path, metric), seed.summary["step"]
    if not seed.summary["finished"]:  # What lies past the checkpoint will be done again.
        curve = {step: value for step, value in curve.items() if step <= saved}
    # The summary has every digit of the last point, and has it even if the events are lost.
    is_there = bool(curve) and math.isclose(curve[max(curve)], last, rel_tol=1e-6, abs_tol=1e-30)
    curve[max(curve) if is_there else saved] = last
    curve = {step: value for step, value in curve.items() if step <= until}
    if not curve or not math.isfinite(curve[max(curve)]):
        return {}
    return {step: value for step, value in curve.items() if math.isfinite(value)}


def _cautions(experiments: Sequence[Experiment], rows: Sequence[Row], metric: str) -> list[str]:
    shown = [(each, row) for each, row in zip(experiments, rows, strict=True) if row["seeds"]]
    notes, counts = [], {len(row["seeds"]) for _, row in shown}
    # The length of a run that ends when it has converged is no budget.
    ends = {row["step"] for each, row in shown if not each.config.stops_early}
    if len(ends) > 1 and min(ends) < 0.95 * max(ends):
        notes.append(f"The rows end at different steps: --step {min(ends)} reads none past that.")
    keys = differing_keys([each for each, _ in shown])
    if tasks := [key for key in keys if key.startswith(TASK_KEYS)]:
        notes.append(f"The rows differ in {tasks[0]}, so their figures may be on other scales.")
    notes += [
        f"{each.name} is not to be trusted: {found}."
        for each in experiments
        if (found := next(filter(None, (own.summary.get("diverged") for own in each.seeds)), None))
    ]
    if metric.endswith("loss") and any(map(_is_agent, experiments)):
        notes.append("A lower loss does not make a better agent: this is no ranking.")
    if metric == ESTIMATED:
        notes.append("These are estimates from a log: `eval` gives their intervals over people.")
    if metric == "eval/best_return":
        notes.append("This is the best of many evaluations, so it is optimistic.")
    elif best := [each.name for each, _ in shown if each.settings.get("eval.keep_best")]:
        more = f" and {len(best) - 1} more" if len(best) > 1 else ""
        notes.append(
            f"With keep_best ({best[0]}{more}), these are not the saved weights' figures: "
            "`eval` measures those."
        )
    if 1 in counts:
        notes.append("One seed gives no interval: train with seeds=[0,1,2,...].")
    if any(1 < count < ENOUGH_SEEDS for count in counts):
        notes.append(f"With under {ENOUGH_SEEDS} seeds, an interval tends to be too narrow.")
    return notes
