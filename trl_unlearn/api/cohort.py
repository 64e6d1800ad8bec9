"""Trains the seeds of a run that stand at the same step, from there to the end."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from trl_unlearn.api.lineage import located
from trl_unlearn.api.machine import library_versions, resolve_device, using_threads
from trl_unlearn.api.progress import mean_metrics, progress_bar
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.setup import Setup
from trl_unlearn.api.whose import check_roster
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.mentored import PupilConfig
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.configs.planners import PlannerConfig
from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.errors import MentorError
from trl_unlearn.core.people import Forgotten, all_but
from trl_unlearn.core.report import Callback, Report
from trl_unlearn.core.state import load_state
from trl_unlearn.rewards.team import Team
from trl_unlearn.training.recorder import Recorder
from trl_unlearn.training.run_folder import RunFolder
from trl_unlearn.training.signals import deferred_signals
from trl_unlearn.training.trainer import Trainer


def machine_for(config: Config, cleanup: ExitStack, device: str | None = None) -> torch.device:
    """Set the threads until `cleanup`, and return the device."""
    cleanup.enter_context(using_threads(config.threads))
    chosen = config.model_copy(update={"device": device or config.device})
    return resolve_device(chosen.training_device)


def assemble(
    configs: Sequence[Config],
    provided: Provided,
    forgotten: Forgotten,
    cleanup: ExitStack,
    resumed: RunFolder | None = None,
    team: Team | None = None,
    used: Config | None = None,
) -> "Cohort":
    """It writes nothing. `resumed` is the folder of one of the seeds, unless the run is new.

    `used` is the config with other places for its parents, or another device. It is not saved.
    """
    config = used.for_each_seed()[0] if used else located(configs[0], resumed)
    seeds, is_new = [each.seed for each in configs], resumed is None
    device, admits = machine_for(config, cleanup), all_but(config.exclude_users, forgotten)
    if used is None and not (resumed and resumed.checkpoint.exists()):
        check_roster(config, forgotten)
    # Each method is imported when it is needed, since its libraries take seconds to load.
    if isinstance(config, ShardedConfig):
        from trl_unlearn.api.sharded_assembly import assemble_sharded
        from trl_unlearn.api.sharding import Sharding

        sharding = Sharding(config, provided, admits, device, cleanup, resumed)
        setup = assemble_sharded(sharding, seeds, is_new)
    elif isinstance(config, DqnConfig | PlannerConfig):
        from trl_unlearn.api.assembly import assemble_agents

        setup = assemble_agents(config, seeds, provided, admits, device, cleanup, resumed)
    elif isinstance(config, PupilConfig):
        from trl_unlearn.api.mentored_assembly import assemble_mentored

        setup = assemble_mentored(config, seeds, provided, admits, device, cleanup, resumed)
    elif isinstance(config, NoisyConfig):
        from trl_unlearn.api.noisy_assembly import assemble_noisy

        is_fitted = resumed is not None and resumed.checkpoint.exists()
        setup = assemble_noisy(config, seeds, provided, admits, device, cleanup, is_new, is_fitted)
    elif isinstance(config, BayesConfig):
        from trl_unlearn.api.bayes_assembly import assemble_bayes

        setup = assemble_bayes(config, seeds, provided, admits, device, resumed)
    else:
        from trl_unlearn.api.reward_assembly import assemble_rewards

        setup = assemble_rewards(config, seeds, admits, device, resumed, team)
    return Cohort(configs, setup, device)


class Cohort:
    """`configs` differ in their seed alone."""

    def __init__(self, configs: Sequence[Config], setup: Setup, device: torch.device) -> None:
        self._configs, self._device, self.schedule = configs, device, setup.schedule
        self._setup, self._job, self._steps = setup, setup.job, setup.schedule.steps

    def train(
        self,
        folders: Sequence[RunFolder],
        callback: Callback | None,
        progress: bool,
        until: int | None = None,
    ) -> bool:
        """Returns whether it reached the step `until`, which by default is the last."""
        job, setup, until = self._job, self._setup, self._steps if until is None else until
        recorders = [self._open(member, folder) for member, folder in enumerate(folders)]
        trainer = Trainer(job, recorders, self.schedule)
        if progress and setup.notice:
            print(setup.notice, file=sys.stderr)

        with (
            deferred_signals() as signals,
            progress_bar(setup.label, job.step, until, progress and setup.has_bar) as show,
        ):
            try:
                for logged in trainer.stretches(until):
                    metrics = [each.metrics for each in recorders]
                    show(job.step, mean_metrics(metrics) if logged else None)
                    if signals or (
                        logged and callback and not self._may_go_on(callback, recorders)
                    ):
                        break
            except MentorError:
                if not signals:
                    trainer.save()
                    raise
            trainer.save()
        return job.step >= until and not trainer.owes_report

    def _may_go_on(self, callback: Callback, recorders: Sequence[Recorder]) -> bool:
        answers = [
            callback(Report(config.seed, self._job.step, self._steps, dict(recorder.metrics)))
            for config, recorder in zip(self._configs, recorders, strict=True)
        ]
        return all(answer is None or answer for answer in answers)

    def _open(self, member: int, folder: RunFolder) -> Recorder:
        config = self._configs[member]
        self._setup.furnish(folder)
        checkpoint = load_state(folder.checkpoint) if folder.checkpoint.exists() else None
        if checkpoint is not None:
            self._job.step = checkpoint["step"]
            self._job.load_member_state(member, checkpoint.pop("job"))
        facts = {
            "method": config.method,
            "seed": config.seed,
            "steps": self._steps,
            "device": str(self._device),
            "versions": library_versions(*self._setup.libraries),
        }
        return Recorder(folder, config.model_dump(), facts, checkpoint)
