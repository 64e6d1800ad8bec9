"""Trains a job in its seeds' folders, with a progress bar, the user's callback and Ctrl-C."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import MentorError, RunError
from trl_unlearn.core.interfaces import Job, Phase
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.report import Callback, Report
from trl_unlearn.core.state import State, load_state
from trl_unlearn.store.checkpointer import Checkpointer
from trl_unlearn.store.checkpoints import load_checkpoint
from trl_unlearn.store.opening import mean_metrics
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import library_versions
from trl_unlearn.training.phase import PhaseTrainer, Preparation
from trl_unlearn.training.progress import progress_bar
from trl_unlearn.training.signals import deferred_signals
from trl_unlearn.training.trainer import Schedule, Trainer


class Setup(NamedTuple):
    """A job that has been checked and is ready to train, as a method hands it to the runner.

    `start` gets each seed's folder, saves there any inputs that it lacks, and returns the job.
    `label` names the progress bar, and `notice` is shown before it. A job that asks a person at
    the terminal has no bar. The summary notes the versions of `libraries`. `preparation` is any
    long work before step 0. `device` is where it trains, if the method has chosen that itself.
    """

    start: Callable[[Sequence[RunFolder]], Job]
    schedule: Schedule
    label: str
    libraries: tuple[str, ...] = ()
    notice: str = ""
    has_bar: bool = True
    preparation: Preparation | None = None
    device: torch.device | None = None


def starting(
    job: Job, save_inputs: Callable[[RunFolder], None] = lambda _folder: None
) -> Callable[[Sequence[RunFolder]], Job]:
    """Return a `Setup.start` for a job that keeps no files of its own."""

    def start(folders: Sequence[RunFolder]) -> Job:
        for folder in folders:
            save_inputs(folder)
        return job

    return start


@dataclass(frozen=True)
class Runner:
    """Trains seeds that stand at the same step. `configs` has one for each."""

    configs: Sequence[RunConfig]
    setup: Setup
    device: torch.device
    personal_parts: Callable[[State], Iterable[PersonalPart]]
    tags: Mapping[str, str]

    def train(
        self,
        folders: Sequence[RunFolder],
        callback: Callback | None,
        progress: bool,
        until: int | None = None,
    ) -> bool:
        """Train from any checkpoint to the step `until`, or the last. Return whether it did.

        To reach step 0 takes no work, not even the preparation's.
        """
        for folder in folders:
            folder.make_private()
        setup, schedule, preparation = self.setup, self.setup.schedule, self.setup.preparation
        until = schedule.steps if until is None else until
        if self.configs[0].value_of("mentor.is_a_person"):  # They would have to play all of it.
            schedule = replace(schedule, evaluates_start=False)
        job = None if preparation and not preparation.apply else self._started(folders)
        checkpointers = [self._checkpointer(*each) for each in enumerate(folders)]
        if progress and setup.notice:
            print(setup.notice, file=sys.stderr)

        if preparation and (until or job is None):
            phase = preparation.open(folders)
            if not self._prepare(phase, job, folders[0], checkpointers, progress):
                return False
            if job is not None and preparation.apply:
                preparation.apply(job)
        job = self._started(folders) if job is None else job
        trainer = Trainer(job, checkpointers, schedule)
        with (
            deferred_signals() as signals,
            progress_bar(setup.label, job.step, until, progress and setup.has_bar) as show,
        ):
            try:
                if until:
                    trainer.evaluate_start()
                    show(job.step, mean_metrics([each.metrics for each in checkpointers]))
                for logged in trainer.chunks(until):
                    metrics = [each.metrics for each in checkpointers]
                    show(job.step, mean_metrics(metrics) if logged else None)
                    if signals or (logged and self._is_stopped(callback, job, metrics)):
                        break
            except MentorError:
                if not signals:
                    trainer.save()
                    raise
            trainer.save()
        for folder in folders if job.step == schedule.steps else ():
            folder.phase.unlink(missing_ok=True)
        return job.step >= until and not trainer.owes_report

    def _prepare(
        self,
        phase: Phase,
        job: Job | None,
        folder: RunFolder,
        checkpointers: Sequence[Checkpointer],
        progress: bool,
    ) -> bool:
        """Do what is left of the phase before step 0, and return whether it got to the end."""
        schedule, is_at_start = self.setup.schedule, not checkpointers[0].has_steps
        trainer = PhaseTrainer(phase, folder, schedule, checkpointers if is_at_start else ())
        has_work = phase.step < phase.steps
        with (
            deferred_signals() as signals,
            progress_bar(phase.label, phase.step, phase.steps, progress and has_work) as show,
        ):
            if job is not None and is_at_start and has_work:
                Trainer(job, checkpointers, schedule).save()  # `forget` needs a checkpoint.
            for _ in trainer.chunks():
                show(phase.step, mean_metrics(trainer.metrics) if is_at_start else None)
                if signals:
                    trainer.save()
                    return False
        return True

    def _is_stopped(self, callback: Callback | None, job: Job, metrics: Sequence[State]) -> bool:
        """Report each seed to any callback, and return whether it said to stop."""
        answers = [
            callback(Report(config.seed, job.step, self.setup.schedule.steps, dict(own)))
            for config, own in zip(self.configs, metrics, strict=True)
            if callback
        ]
        return not all(answer is None or answer for answer in answers)

    def _started(self, folders: Sequence[RunFolder]) -> Job:
        """Return the job, as it stands in any checkpoints."""
        job = self.setup.start(folders)
        for member, folder in enumerate(folders):
            if folder.checkpoint.exists():
                checkpoint = load_checkpoint(folder)
                job.step = checkpoint["step"]
                job.load_member_state(member, checkpoint["job"])
        return job

    def _checkpointer(self, member: int, folder: RunFolder) -> Checkpointer:
        config, file = self.configs[member], folder.checkpoint
        checkpoint = load_state(file, tensors=False) if file.exists() else None
        facts = {
            "method": config.method,
            "seed": config.seed,
            "steps": self.setup.schedule.steps,
            "device": str(self.setup.device or self.device),
            "versions": library_versions(*self.setup.libraries),
        }
        checkpointer = Checkpointer(
            folder, config.model_dump(), facts, checkpoint, self.personal_parts, self.tags
        )
        if self.setup.schedule.is_private:
            checkpointer.events.stop_clock()
        return checkpointer


def train_through(runner: Runner, folders: Sequence[RunFolder], step: int, progress: bool) -> None:
    """Train to `step` with no checkpoint on the way, since a stopped rewrite is discarded."""
    schedule = replace(runner.setup.schedule, checkpoint_every=0, checkpoint_seconds=math.inf)
    runner = replace(runner, setup=runner.setup._replace(schedule=schedule))
    if not runner.train(folders, None, progress, until=step):
        raise RunError("it was interrupted")
