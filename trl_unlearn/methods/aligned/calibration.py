"""Gets one seed's gap from the log, rounded or private, and keeps it in the run's folder."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trl_unlearn.alignment.fitting import Fit, familiar_rows, fit_gap
from trl_unlearn.alignment.gap import Gap, Mover
from trl_unlearn.alignment.people import ENOUGH_PEOPLE, Compared, compare_people, rows_for_each
from trl_unlearn.alignment.private import RELEASES, Releases, private_gap
from trl_unlearn.alignment.rounding import Sensitive, round_gap
from trl_unlearn.alignment.source_model import Comparison, SourceModel
from trl_unlearn.alignment.survey import random_play
from trl_unlearn.configs.aligned import GapPrivacySection
from trl_unlearn.core import seeding
from trl_unlearn.core.state import State, load_state, save_state
from trl_unlearn.methods.aligned.task import AlignedTask
from trl_unlearn.privacy.mechanisms import noisy_count
from trl_unlearn.privacy.plan import COUNT_SHARE, DEFAULT_DELTA, Plan
from trl_unlearn.store.run_folder import RunFolder

NEIGHBOURS = "all of one person's rows are added to the log, or removed"
NOT_COVERED = [
    "tuning, other seeds and other runs on the same data: each spends its own epsilon",
    "whatever the simulator, or the environment that the agent is evaluated in, knows of people",
    "the private/ folder, what `eval --data` prints, and how long the gap took to fit",
    "warnings and errors about the data, which may name ids",
]


def gap_file(folder: RunFolder) -> Path:
    return folder.inputs / "gap.safetensors"


@dataclass(frozen=True)
class Calibration:
    """One seed's gap. The agent depends on `source`, which owes nothing to people, and on `gap`.

    `compared` saves a deletion from asking the simulator again. A private gap has a `plan` instead,
    and a new one says whether it `misses` the log.
    """

    source: SourceModel
    gap: Gap
    metrics: dict[str, float]
    compared: Compared | None = None
    plan: Plan | None = None
    misses: bool = False

    def mover(self, task: AlignedTask) -> Mover:
        return Mover(self.source, self.gap, task.codecs.observations.bounds, task.config.gamma)

    @property
    def facts(self) -> State:
        """What the summary says of it."""
        if self.plan is None:
            return {"unlearning": {"retrain_share": self.metrics["forget/retrain_share"]}}
        own = {"neighbours": NEIGHBOURS, "not_covered": NOT_COVERED}
        counted = {"train": {"estimated_people": self.plan.units}}
        return {"privacy": self.plan.statement(self.plan.steps) | own, "data": counted}

    def save(self, folder: RunFolder) -> None:
        state = {"source": self.source.state(), "gap": self.gap.state(), "metrics": self.metrics}
        state |= {"compared": self.compared.state()} if self.compared else {}
        state |= {"plan": dataclasses.asdict(self.plan)} if self.plan else {}
        folder.make_private()
        folder.inputs.mkdir(exist_ok=True)
        save_state(gap_file(folder), state)

    @classmethod
    def load(cls, task: AlignedTask, folder: RunFolder) -> "Calibration":
        state = load_state(gap_file(folder))
        return cls(
            SourceModel.from_state(task.encoding, task.simulator, state["source"]),
            Gap.from_state(state["gap"]),
            dict(state["metrics"]),
            Compared.from_state(state["compared"]) if "compared" in state else None,
            Plan(**state["plan"]) if "plan" in state else None,
        )


def calibrate(task: AlignedTask, seed: int) -> Calibration:
    """Survey the simulator, and fit the gap."""
    config, source = task.config, survey(task, seed)
    if config.privacy.epsilon is None:
        return rounded_calibration(task, seed, source)
    secret = seeding.secret_generator()
    plan = make_plan(config.privacy, len(np.unique(task.log.steps["user"])), secret)
    most_rows = rows_for_each(plan.units, seed)
    compared = compare_people(source, task.log, config.gamma, seed, most_rows)
    gap, misses = private_gap(source, compared.rows, compared.owners, Releases(plan, secret))
    spent = {"privacy/epsilon": plan.spent(plan.steps)}
    return Calibration(source, gap, _sizes(source, gap) | spent, None, plan, misses)


def survey(task: AlignedTask, seed: int) -> SourceModel:
    config, transfer = task.config, task.config.transfer
    with task.source.first_use("in random play"):
        played = random_play(task.source.make(), task.codecs, transfer.survey, config.gamma, seed)
    return SourceModel.fit(task.encoding, task.simulator, played, transfer.curved_features, seed)


def make_plan(privacy: GapPrivacySection, people: int, secret: np.random.Generator) -> Plan:
    assert privacy.epsilon is not None
    count_epsilon = COUNT_SHARE * privacy.epsilon
    return Plan(
        mechanism="dp_sgd",
        unit="user",
        budget=privacy.epsilon,
        delta=privacy.delta or DEFAULT_DELTA,
        units=noisy_count(people, count_epsilon, secret),
        steps=RELEASES,
        sample_rate=1.0,
        clip=1.0,
        sparsity=None,
        count_epsilon=count_epsilon,
    ).calibrated()


def fit_people(source: SourceModel, compared: Compared) -> tuple[Fit, list[Sensitive], Comparison]:
    """Return the unrounded fit, how it hangs on each person, and the rows that it was fitted on."""
    rows = np.flatnonzero(familiar_rows(source, compared.rows))
    rows = rows[np.argsort(compared.is_second[rows], kind="stable")]
    real, owners = compared.rows.at(rows), compared.owners[rows]
    fit = fit_gap(source, real, int((~compared.is_second[rows]).sum()))
    return fit, [Sensitive.of(each, owners, len(compared.counts)) for each in fit.outputs], real


def rounded_calibration(
    task: AlignedTask, seed: int, source: SourceModel, known: Compared | None = None
) -> Calibration:
    """Fit and round the gap. Every choice is made afresh: `known` only saves time."""
    config, keys = task.config, task.config.unlearning
    people = int(np.count_nonzero(np.bincount(task.log.steps["user"])))
    limits = rows_for_each(people, seed), ENOUGH_PEOPLE
    compared = compare_people(source, task.log, config.gamma, seed, *limits, known)
    fit, outputs, _ = fit_people(source, compared)
    fitted = len(compared.counts) / people
    share = keys.retrain_share / fitted
    gap, is_decisive = round_gap(fit, outputs, share, keys.rounding_error, seed)
    metrics = fit.metrics(source) | _sizes(source, gap)
    metrics["forget/retrain_share"] = float(is_decisive.mean() * fitted)
    return Calibration(source, gap, metrics, compared)


def _sizes(source: SourceModel, gap: Gap) -> dict[str, float]:
    """Return how far each entry is moved on the source's own steps, whose features are white."""
    sizes = np.linalg.norm(gap.inputs, axis=0) * source.scales.units[:-1]
    return {
        f"gap_moved/input_{at}": float(sizes[at]) for at in np.flatnonzero(source.scales.is_movable)
    }
