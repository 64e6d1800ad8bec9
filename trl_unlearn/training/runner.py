"""Trains a job in its seeds' folders, with a progress bar, the user's callback and Ctrl-C."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import MentorError
from trl_unlearn.core.interfaces import Job
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.report import Callback, Report
from trl_unlearn.core.state import State, load_state
from trl_unlearn.store.checkpointer import Checkpointer
from trl_unlearn.store.opening import mean_metrics
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import library_versions
from trl_unlearn.training.progress import progress_bar
from trl_unlearn.training.signals import deferred_signals
from trl_unlearn.training.trainer import Schedule, Trainer


class Setup(NamedTuple):
    """A job that has been checked and is ready to train, as a method hands it to the runner.

    `start` gets each seed's folder, saves there any inputs that it lacks, and returns the job.
    `label` names the progress bar, and `notice` is shown before it. A job that asks a person at
    the terminal has no bar. The summary notes the versions of `libraries`.
    """

    start: Callable[[Sequence[RunFolder]], Job]
    schedule: Schedule
    label: str
    libraries: tuple[str, ...] = ()
    notice: str = ""
    has_bar: bool = True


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
        """Train from any checkpoint to the step `until`, or the last. Return whether it did."""
        for folder in folders:
            folder.make_private()
        setup, job = self.setup, self.setup.start(folders)
        until = setup.schedule.steps if until is None else until
        checkpointers = [self._restore(job, *each) for each in enumerate(folders)]
        trainer = Trainer(job, checkpointers, setup.schedule)
        if progress and setup.notice:
            print(setup.notice, file=sys.stderr)

        with (
            deferred_signals() as signals,
            progress_bar(setup.label, job.step, until, progress and setup.has_bar) as show,
        ):
            try:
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
        return job.step >= until and not trainer.owes_report

    def _is_stopped(self, callback: Callback | None, job: Job, metrics: Sequence[State]) -> bool:
        """Report each seed to any callback, and return whether it said to stop."""
        answers = [
            callback(Report(config.seed, job.step, self.setup.schedule.steps, dict(own)))
            for config, own in zip(self.configs, metrics, strict=True)
            if callback
        ]
        return not all(answer is None or answer for answer in answers)

    def _restore(self, job: Job, member: int, folder: RunFolder) -> Checkpointer:
        config = self.configs[member]
        checkpoint = load_state(folder.checkpoint) if folder.checkpoint.exists() else None
        if checkpoint is not None:
            job.step = checkpoint["step"]
            job.load_member_state(member, checkpoint.pop("job"))
        facts = {
            "method": config.method,
            "seed": config.seed,
            "steps": self.setup.schedule.steps,
            "device": str(self.device),
            "versions": library_versions(*self.setup.libraries),
        }
        return Checkpointer(
            folder, config.model_dump(), facts, checkpoint, self.personal_parts, self.tags
        )
