"""The job of an aligned agent, and one that writes a trained agent's run again without training.

A deletion always writes the run in the second way, so that no file shows whether it trained.
"""

from collections.abc import Sequence
from typing import NamedTuple

from trl_unlearn.core.interfaces import Job, Metrics
from trl_unlearn.core.state import State, load_state
from trl_unlearn.methods.aligned.calibration import Calibration
from trl_unlearn.methods.aligned.simulation import MEASURE, MovedExperience, SimulatedEvaluator
from trl_unlearn.methods.aligned.task import AlignedTask
from trl_unlearn.methods.off_policy.algorithms import arithmetic
from trl_unlearn.methods.off_policy.members import Members
from trl_unlearn.methods.rl.evaluators import make_evaluators
from trl_unlearn.methods.rl.experience import require_replay_memory
from trl_unlearn.store.opening import read_model
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.best_model import ModelSelection
from trl_unlearn.training.experience import OnlineExperience
from trl_unlearn.training.online import OnlineJob


def _training(task: AlignedTask, calibrations: Sequence[Calibration]) -> OnlineJob:
    """Build the job that trains each seed's agent. It is given no log, and reads only the gaps."""
    context, config, description = task.context, task.config, task.description
    names, movers = (
        [f"seed {seed}" for seed in context.seeds],
        [c.mover(task) for c in calibrations],
    )
    members = Members(context, description, names, config.steps)
    builder, key = members.builder, f"{config.algorithm}.buffer_size"
    records = len(names) * config.transfer.ratio * builder.capacity
    require_replay_memory(records, task.codecs, context.device, key)
    plain = builder.source(task.opened_source, steer=lambda at, step: movers[at].steer(step))
    assert isinstance(plain, OnlineExperience)
    moved = MovedExperience(plain.collector, plain.replay, plain.tag, movers)
    evaluators = []
    if task.real:
        evaluators = make_evaluators(config, context.seeds, task.real, members.policy, None)
    # The real environment may not repeat itself, so it must not choose the weights.
    evaluators.append(SimulatedEvaluator(task, movers, members.policy))
    selection = ModelSelection(
        members.learner, description, len(names), evaluators, config.eval.keep_best, measure=MEASURE
    )
    return OnlineJob(members.updates(builder.data_sources(members.learner, moved, ())), selection)


class AlignedJob(Job):
    """Trains each seed's agent, and keeps what it has logged for a deletion to write again."""

    def __init__(self, task: AlignedTask, calibrations: Sequence[Calibration]) -> None:
        self._job, self._calibrations, self.step = _training(task, calibrations), calibrations, 0
        self._here = arithmetic(task.config, task.context.device)
        self._arithmetic = [[self._here] for _ in calibrations]
        self._logged: list[State] = [{"train": {}, "eval": {}} for _ in calibrations]

    def advance(self, limit: int) -> None:
        self._job.advance(limit)
        self.step = self._job.step

    def _note(self, kind: str, metrics: list[Metrics]) -> list[Metrics]:
        for logged, own in zip(self._logged, metrics, strict=True):
            logged[kind][str(self.step)] = dict(own.scalars)
        return [Metrics(own.scalars) for own in metrics]

    def take_metrics(self) -> list[Metrics]:
        metrics = self._note("train", self._job.take_metrics())
        for own, calibration in zip(metrics, self._calibrations, strict=True):
            own.scalars |= calibration.metrics
        return metrics

    def evaluate(self) -> list[Metrics]:
        return self._note("eval", self._job.evaluate())

    def facts(self, member: int) -> State:
        return self._calibrations[member].facts

    def model(self, member: int) -> State:
        privacy = {key: each for key, each in self.facts(member).items() if key == "privacy"}
        return self._job.model(member) | privacy

    def member_state(self, member: int) -> State:
        notes = {"logged": self._logged[member], "arithmetic": self._arithmetic[member]}
        return notes | {"training": self._job.member_state(member)}

    def load_member_state(self, member: int, state: State) -> None:
        self._job.step, used = self.step, state["arithmetic"]
        self._job.load_member_state(member, state["training"])
        self._logged[member] = state["logged"]
        self._arithmetic[member] = used + [self._here] * (self._here not in used)


class Trained(NamedTuple):
    """One seed's agent as a folder holds it: the job's `state`, and the `model`."""

    state: State
    model: State

    @classmethod
    def read(cls, folder: RunFolder) -> "Trained":
        return cls(load_state(folder.checkpoint)["job"], read_model(folder))


class RecordedJob(Job):
    """Logs and saves one seed as training it did, with the figures of a new `calibration`."""

    def __init__(self, trained: Trained, calibration: Calibration, last: int) -> None:
        self._trained, self._calibration, self._last, self.step = trained, calibration, last, 0

    def advance(self, limit: int) -> None:
        self.step = min(limit, self._last)

    def _logged(self, kind: str) -> dict[str, float]:
        return dict(self._trained.state["logged"][kind].get(str(self.step), {}))

    def take_metrics(self) -> list[Metrics]:
        return [Metrics(self._logged("train") | self._calibration.metrics)]

    def evaluate(self) -> list[Metrics]:
        return [Metrics(self._logged("eval"))]

    def facts(self, member: int) -> State:
        return self._calibration.facts

    def model(self, member: int) -> State:
        return self._trained.model

    def member_state(self, member: int) -> State:
        return self._trained.state

    def load_member_state(self, member: int, state: State) -> None:
        raise AssertionError("it is always written from step 0")
