"""Runs the long work that comes before a job's step 0, such as pretraining or embedding."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from trl_unlearn.core.interfaces import Job, Metrics, Phase
from trl_unlearn.core.state import load_state, save_state
from trl_unlearn.store.checkpointer import Checkpointer
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.trainer import CheckpointTimer, Schedule


class Preparation(NamedTuple):
    """The phase that a job needs first. `open` returns it for the seeds' folders.

    `apply` hands the finished phase's result to the restored job. Without it, the job cannot be
    made from anything less, and is started only after the phase.
    """

    open: Callable[[Sequence[RunFolder]], Phase]
    apply: Callable[[Job], None] | None = None


class PhaseTrainer:
    """Advances a phase, checkpoints it in `folder` as `schedule` says, and draws its curves.

    The seeds share one checkpoint, so no kill leaves them at different steps. A run's events are
    cleared whenever it opens at step 0, so all the points so far are then written again.
    """

    def __init__(
        self,
        phase: Phase,
        folder: RunFolder,
        schedule: Schedule,
        checkpointers: Sequence[Checkpointer] = (),
    ) -> None:
        self._phase, self._file, self._checkpointers = phase, folder.phase, checkpointers
        self._timer, self._every = CheckpointTimer(schedule), schedule.checkpoint_every
        if phase.step < phase.steps and self._file.exists():
            saved = load_state(self._file)
            if saved["identity"] == phase.identity:
                phase.load_state(saved["state"])
        self._saved_step, self._drawn = phase.step, [0] * len(checkpointers)
        self.metrics: list[dict[str, float]] = [{} for _ in checkpointers]

    def chunks(self) -> Iterator[None]:
        """Do the rest of the phase, yielding between chunks. `save` is safe at any yield."""
        phase = self._phase
        self._draw()
        while phase.step < phase.steps:
            before = phase.step
            phase.advance(self._every)
            self._draw()
            is_due = phase.step > before and self._every > 0 and phase.step % self._every == 0
            if phase.step < phase.steps and self._timer.allows(is_due):
                self.save()
            yield
        if phase.is_kept and self._saved_step < phase.steps:
            self.save()
        phase.finish()
        if not phase.is_kept:
            self._file.unlink(missing_ok=True)

    def _draw(self) -> None:
        for member, checkpointer in enumerate(self._checkpointers):
            for step, scalars in self._phase.points(member)[self._drawn[member] :]:
                checkpointer.events.write(step, Metrics(scalars))
                self.metrics[member] |= scalars
                self._drawn[member] += 1

    def save(self) -> None:
        with self._timer.saving():
            save_state(self._file, {"identity": self._phase.identity, "state": self._phase.state()})
        self._saved_step = self._phase.step


def complete(phase: Phase) -> None:
    """Do a whole phase, with no checkpoint and no curves."""
    while phase.step < phase.steps:
        phase.advance(0)
    phase.finish()
