"""Drives a job: logs, evaluates and checkpoints. It knows no algorithm."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from trl_unlearn.core.interfaces import Job, Metrics
from trl_unlearn.ops.schedules import next_multiple
from trl_unlearn.store.checkpointer import Checkpointer


@dataclass(frozen=True)
class Schedule:
    """How long a job trains, and how often it logs, evaluates and checkpoints, in its own steps.

    Each also falls due at the last step, unless its period is 0, which is never. A job with
    evaluations has one at step 0 too, which must spend no privacy, unless not `evaluates_start`.
    With a `checkpoint_share`, one is skipped until the last has taken only that share of the time.
    With `is_private`, an evaluation is shown only once its step is in a checkpoint. A crash then
    loses only steps that no one has seen, and taking them again spends no more privacy. Its
    events all have one time, since the time that a step takes tells how much data there is.
    """

    steps: int
    log_every: int
    eval_every: int
    checkpoint_every: int = 0
    checkpoint_seconds: float = 300.0
    is_private: bool = False
    is_timed: bool = True
    checkpoint_share: float | None = None
    evaluates_start: bool = True


class CheckpointTimer:
    """Times checkpoints, to decide from a `Schedule` whether to write the next."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._saved_at, self._saving_took = time.perf_counter(), 0.0

    def allows(self, is_due: bool) -> bool:
        """Return whether to save now. `is_due` says that the step is one of the schedule's."""
        schedule, waited = self._schedule, time.perf_counter() - self._saved_at
        share = schedule.checkpoint_share
        is_affordable = share is None or self._saving_took <= share * waited
        return (is_due and is_affordable) or waited > schedule.checkpoint_seconds

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._saved_at = time.perf_counter()
        self._saving_took = self._saved_at - started


class Trainer:
    """The training loop. `checkpointers` has one for each of the job's members."""

    def __init__(self, job: Job, checkpointers: Sequence[Checkpointer], schedule: Schedule) -> None:
        self._job, self._checkpointers, self._schedule = job, checkpointers, schedule
        self._saved_step: int | None = None
        self._timer = CheckpointTimer(schedule)
        # A mentor may fail in an evaluation. That step's report is then made on resuming.
        self.owes_report = any(checkpointer.owes_report for checkpointer in checkpointers)

    def evaluate_start(self) -> None:
        """Log the evaluation at step 0, if the job is there and the schedule has one."""
        if self._job.step == 0 and self._schedule.eval_every and self._schedule.evaluates_start:
            self._log(self._job.evaluate())

    def chunks(self, until: int) -> Iterator[bool]:
        """Train to the step `until`, yielding after each chunk whether it logged.

        The caller may stop at any yield, and `save` is safe there.
        """
        job, schedule = self._job, self._schedule
        periods = (schedule.log_every, schedule.eval_every, schedule.checkpoint_every)
        first_step, started = job.step, time.perf_counter()
        while job.step < until or self.owes_report:
            before = job.step
            if not self.owes_report:
                due = (next_multiple(job.step, each) for each in periods if each)
                job.advance(min(schedule.steps, until, *due))
                if job.step == before:
                    yield False
                    continue
            logging, evaluating = self._due(schedule.log_every), self._due(schedule.eval_every)
            withholding = evaluating and schedule.is_private
            if withholding:
                for checkpointer, own in zip(self._checkpointers, job.evaluate(), strict=True):
                    checkpointer.log_once_saved(own.scalars)
            elif evaluating:
                self.owes_report = True
                self._log(job.evaluate())
            self.owes_report = False
            if logging:
                metrics = job.take_metrics()
                speed = len(metrics) * (job.step - first_step) / (time.perf_counter() - started)
                for member in metrics if schedule.is_timed else ():
                    member.scalars["time/steps_per_second"] = speed
                self._log(metrics)
            if withholding or self._timer.allows(self._due(schedule.checkpoint_every)):
                self.save()
            yield logging or evaluating

    def _due(self, period: int) -> bool:
        step = self._job.step
        return period > 0 and (step % period == 0 or step == self._schedule.steps)

    def _log(self, metrics: Sequence[Metrics]) -> None:
        for checkpointer, own in zip(self._checkpointers, metrics, strict=True):
            checkpointer.log(self._job.step, own)

    def save(self) -> None:
        job = self._job
        if self._saved_step == job.step:
            return
        finished = job.step == self._schedule.steps and not self.owes_report
        with self._timer.saving():
            for member, checkpointer in enumerate(self._checkpointers):
                checkpointer.owes_report = self.owes_report
                state, model = job.member_state(member), job.model(member)
                checkpointer.save(job.step, finished, state, model, job.facts(member))
        self._saved_step = job.step
