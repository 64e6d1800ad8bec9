"""Tests an aligned run's privacy claim: its mechanism with canaries, and then its public files."""

import csv
import dataclasses
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from trl_unlearn.alignment.private import PrivateFit, Releases
from trl_unlearn.alignment.survey import random_play
from trl_unlearn.configs.aligned import AlignedConfig
from trl_unlearn.core import seeding
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.records import Steps
from trl_unlearn.core.state import State
from trl_unlearn.methods.aligned.task import AlignedTask
from trl_unlearn.methods.base import AuditOptions, Finding, StoredRun
from trl_unlearn.methods.privacy_audit import (
    attack_files,
    enough_trials,
    privacy_finding,
    public_numbers,
)
from trl_unlearn.ops.auditing import CONFIDENCE, epsilon_lower_bound
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.store.opening import read_model
from trl_unlearn.store.run_folder import RunFolder

TRIAL_LIMITS = (1024, 16_384)
CANARY_ROWS, CANARY_SIZE = 8, 1e3
PEOPLE, ROWS_EACH, TARGET_ROWS = 6, 5, 12
SMALL = {
    "device": "cpu",
    "threads": 1,
    "seeds": None,
    "exclude_users": [],
    "steps": 2,
    "transfer.survey": 256,
    "eval": {"every": 2, "episodes": 1, "max_steps": 2},
}


def audit_privacy(run: StoredRun[AlignedConfig], options: AuditOptions) -> tuple[State, Finding]:
    """Return an empirical lower bound on the run's epsilon, as a reward run's audit does."""
    stated = read_model(run.seeds()[0].folder, tensors=False)["privacy"]
    plan = Plan.stated_in(stated)
    trials = options.trials or enough_trials(plan, TRIAL_LIMITS)
    present = seeding.generator(run.config.seed, "canaries").random(trials) < 0.5
    found, noiseless = (
        epsilon_lower_bound(canary_scores(each, present), present, plan.delta)
        for each in (plan, dataclasses.replace(plan, noise=0.0))
    )
    files = _audit_files(run, plan, options)
    result = {
        "epsilon": plan.budget,
        "delta": plan.delta,
        "unit": plan.unit,
        "trials": trials,
        "confidence": CONFIDENCE,
        "lower_bound": found,
        "lower_bound_without_noise": noiseless,
        "files": files,
        "refuted": found > stated["budget"] or files["lower_bound"] > files["epsilon"],
    }
    return result, privacy_finding(result)


def canary_scores(plan: Plan, present: Array) -> Array:
    """Fit a person whose gap no fit can reach, or no one, and sum all that is released."""
    secret, scores = seeding.secret_generator(), []
    for is_present in present.tolist():
        rows = np.ones((CANARY_ROWS * is_present, 1))
        fit = PrivateFit(Releases(plan, secret), np.full(int(is_present), CANARY_ROWS))
        fit.vote(rows > 0)
        fit.descend([CANARY_SIZE * rows], CANARY_SIZE**3 * rows)
        fit.vote(rows > 0)
        scores.append(np.sum(fit.releases.made))
    return np.array(scores)


def _audit_files(run: StoredRun[AlignedConfig], plan: Plan, commands: AuditOptions) -> State:
    """Train and export small runs on the simulator's own steps, with and without an odd person."""
    with ExitStack() as cleanup:
        task = AlignedTask.open(run.contexts(cleanup)[0])
        count = PEOPLE * ROWS_EACH + TARGET_ROWS
        steps = random_play(task.source.make(), task.codecs, count, 1.0, 0)
    steps.reward[-TARGET_ROWS:] += 1 + np.abs(steps.reward).max()
    config, passed = run.config.model_dump(exclude={"data"}), run.user_objects

    def trial(epsilon: float, is_present: bool, folder: Path) -> dict[str, float]:
        _write_log(folder / "log.csv", task, steps.at(slice(None if is_present else -TARGET_ROWS)))
        own, out = {"privacy.epsilon": epsilon, "data.path": folder / "log.csv"}, folder / "out"
        objects = {"env": passed.env, "source": passed.source, "network": passed.network}
        trained = RunFolder(commands.train(config, SMALL, own, out=out / "run", **objects))
        commands.export(trained.path, out=out / "export", network=passed.network)
        return public_numbers(trained, out)

    return attack_files(plan, trial)


def _write_log(path: Path, task: AlignedTask, steps: Steps) -> None:
    codec, actions, rows = task.codecs.observations, task.codecs.actions, len(steps.reward)
    columns = {"user_id": np.minimum(np.arange(rows) // ROWS_EACH, PEOPLE), "reward": steps.reward}
    columns |= {"episode": np.arange(rows), "terminated": steps.discount == 0}
    for prefix, seen in (("", steps.observation), ("next_", steps.next_observation)):
        columns |= {f"{prefix}obs_{at}": seen[:, at] for at in range(codec.size)}
    if actions.is_discrete:
        columns["action"] = steps.action + actions.lowest
    else:
        columns |= {f"action_{at}": each for at, each in enumerate(steps.action.T)}
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
