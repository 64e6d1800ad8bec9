"""Builds the job that an aligned config describes."""

from collections.abc import Sequence

from trl_unlearn.configs.aligned import AlignedConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Job
from trl_unlearn.methods.aligned.calibration import Calibration, calibrate, gap_file
from trl_unlearn.methods.aligned.checks import check_actions, require_a_fit, warn_of_a_poor_fit
from trl_unlearn.methods.aligned.job import AlignedJob
from trl_unlearn.methods.aligned.task import AlignedTask
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.off_policy.algorithms import algorithm_named, label_of
from trl_unlearn.methods.off_policy.members import warn_if_too_short
from trl_unlearn.methods.rl.online import online_setup, try_out
from trl_unlearn.methods.rl.sources import keep_log
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.runner import Setup

BEFOREHAND = "Forgetting one person will train the agent again for about {:.2%} of the people."


def build_aligned(context: Context[AlignedConfig]) -> Setup:
    task = AlignedTask.open(context)
    config, fresh, notice = task.config, list[Calibration](), ""
    if context.folder is None:
        _try_out(task)
        fresh = [calibrate(task, seed) for seed in context.seeds]
        require_a_fit(task, fresh[0])
        if config.privacy.epsilon is None:
            shares = [each.metrics["forget/retrain_share"] for each in fresh]
            notice = BEFOREHAND.format(sum(shares) / len(shares))
    job = AlignedJob(task, fresh) if fresh else None

    def stored(seed: int, folder: RunFolder) -> Calibration:
        if gap_file(folder).exists() or folder.checkpoint.exists():
            return Calibration.load(task, folder)
        warn_of_a_poor_fit(task, calibration := calibrate(task, seed))
        return calibration

    def start(folders: Sequence[RunFolder]) -> Job:
        calibrations = fresh or list(map(stored, context.seeds, folders))
        for calibration, folder in zip(calibrations, folders, strict=True):
            save_inputs(task, calibration, folder)
        return job or AlignedJob(task, calibrations)

    return online_setup(config, start, label_of(config))._replace(notice=notice)


def save_inputs(task: AlignedTask, calibration: Calibration, folder: RunFolder) -> None:
    """Keep the log and the gap. A private gap is on the disk before anything is made from it."""
    keep_log(task.kept_log, folder, folder.log)
    if not gap_file(folder).exists():
        calibration.save(folder)


def _try_out(task: AlignedTask) -> None:
    config, codecs = task.config, task.codecs
    try_out(config, task.real, [task.opened_source])
    check_actions(task)
    warn_if_too_short(
        config, algorithm_named(config.algorithm).schedule(config, codecs), config.steps
    )
    if config.privacy.epsilon is not None and not task.kept_log.is_named:
        raise UserError(
            f"{config.data.path} has no ids, so privacy could not be for each person: name their "
            "column in data.user_column"
        )
