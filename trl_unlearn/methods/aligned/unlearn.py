"""Fits an aligned run's gap again on another log, and trains the agent only if it has changed."""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl_unlearn.core.log import Log
from trl_unlearn.core.state import State, load_state
from trl_unlearn.methods.aligned.building import save_inputs
from trl_unlearn.methods.aligned.calibration import (
    Calibration,
    calibrate,
    gap_file,
    rounded_calibration,
)
from trl_unlearn.methods.aligned.checks import check_actions, require_a_fit, warn_of_a_poor_fit
from trl_unlearn.methods.aligned.job import AlignedJob, RecordedJob, Trained
from trl_unlearn.methods.aligned.task import AlignedTask
from trl_unlearn.methods.base import Context, Revised
from trl_unlearn.methods.off_policy.algorithms import algorithm_named, arithmetic, repeats_its_bits
from trl_unlearn.methods.rl.online import online_setup
from trl_unlearn.store.opening import parent_run
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.runner import Runner, starting, train_through

logger = logging.getLogger(__name__)

RELATIVE_TO = (
    "a run with the same config, seed and simulator, on a log without their rows; what others did "
    "because of them is still in the log"
)


class AlignedRevision:
    """One seed of a stored aligned run, opened to forget people or to take more of a log."""

    relative_to = RELATIVE_TO

    def __init__(self, context: Context[Any]) -> None:
        self.task, (self.seed,), folder = AlignedTask.open(context), context.seeds, context.folder
        assert folder is not None
        self._folder, self.step, self._used = folder, 0, list[State]()
        if folder.checkpoint.exists():
            saved = load_state(folder.checkpoint, tensors=False)
            self.step, self._used = saved["step"], saved["job"]["arithmetic"]

    @property
    def is_repeatable(self) -> bool:
        """Whether training from nothing, in this process, would give the same bits."""
        here = arithmetic(self.task.config, self.task.context.device)
        # Seeds train in one batch, and a GPU rounds one of them alone in another way.
        if "deterministic" in here and parent_run(self._folder):
            return False
        return repeats_its_bits(here) and all(each == here for each in self._used)

    def knows(self, users: frozenset[str]) -> set[str]:
        return set(users.intersection(self.task.kept_log.users))

    def without(self, users: frozenset[str]) -> Revised:
        return self._on(self.task.without(users), refuses=False)

    def grown(self, log: Log) -> Revised:
        check_actions(task := replace(self.task, kept_log=log))
        return self._on(task, refuses=True)

    def _on(self, task: AlignedTask, refuses: bool) -> Revised:
        """Return the run that this task's log gives. Unless it `refuses` one, a poor fit warns."""
        if gap_file(self._folder).exists() or self._folder.checkpoint.exists():
            old = Calibration.load(self.task, self._folder)
            new = rounded_calibration(task, self.seed, old.source, old.compared)
            holds = self._folder.checkpoint.exists() and new.gap.equals(old.gap)
        else:
            new, holds = calibrate(task, self.seed), False
        if refuses:
            require_a_fit(task, new)
        elif not holds:
            warn_of_a_poor_fit(task, new)
        if not holds and self.step:
            logger.warning("the rounded gap has changed, so the agent is trained again")
        trained = Trained.read(self._folder) if holds else self.train(task, new)

        def start(folders: Sequence[RunFolder]) -> RecordedJob:
            save_inputs(task, new, folders[0])
            return RecordedJob(trained, new, self.step)

        config = task.config
        whole = (
            algorithm_named(config.algorithm).schedule(config, task.codecs).updates_by(self.step)
        )
        cost = {"seeds_retrained": int(not holds), "updates_to_retrain": whole}
        cost["updates"] = 0 if holds else whole
        setup = online_setup(config, start, "writing")._replace(has_bar=False)
        return Revised(setup, self.step, [], cost, {}, {"equal_bits": self.is_repeatable})

    def train(self, task: AlignedTask, calibration: Calibration) -> Trained:
        """Train the agent from nothing, as far as the run has come, in a folder that is removed."""
        config = task.config
        setup = online_setup(config, starting(AlignedJob(task, [calibration])), "")
        runner = Runner([config], setup, task.context.device, lambda _model: (), {})
        # Named and placed so that a later deletion reaches what a killed one leaves.
        self._folder.make_private()
        with tempfile.TemporaryDirectory(".partial", ".training", self._folder.private) as name:
            scratch = RunFolder(Path(name))
            shutil.copyfile(self._folder.config, scratch.config)
            train_through(runner, [scratch], self.step, progress=False)
            return Trained.read(scratch)
