"""Trains the seeds of a run that stand at the same step, from there to the end."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.mentored import ImitationConfig
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.configs.planners import PlannerConfig
from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.errors import MentorError
from trl_unlearn.core.people import Forgotten, all_but
from trl_unlearn.core.report import Callback, Report
from trl_unlearn.core.state import load_state
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.privacy.distributed import ProcessGroup
from trl_unlearn.store.checkpointer import Checkpointer
from trl_unlearn.store.lineage import located
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import library_versions, resolve_device, using_threads
from trl_unlearn.training.progress import mean_metrics, progress_bar
from trl_unlearn.training.setup import Setup
from trl_unlearn.training.signals import deferred_signals
from trl_unlearn.training.trainer import Trainer
from trl_unlearn.unlearning.subjects import check_roster


def machine_for(config: Config, cleanup: ExitStack, device: str | None = None) -> torch.device:
    """Set the threads until `cleanup`, and return the device."""
    cleanup.enter_context(using_threads(config.threads))
    chosen = config.model_copy(update={"device": device or config.device})
    return resolve_device(chosen.training_device)


def assemble(
    configs: Sequence[Config],
    user_objects: UserObjects,
    forgotten: Forgotten,
    cleanup: ExitStack,
    resumed: RunFolder | None = None,
    group: ProcessGroup | None = None,
    used: Config | None = None,
) -> "Runner":
    """It writes nothing. `resumed` is the folder of one of the seeds, unless the run is new.

    `used` is the config with other places for its parents, or another device. It is not saved.
    """
    config = used.for_each_seed()[0] if used else located(configs[0], resumed)
    seeds, is_new = [each.seed for each in configs], resumed is None
    device, user_filter = machine_for(config, cleanup), all_but(config.exclude_users, forgotten)
    if used is None and not (resumed and resumed.checkpoint.exists()):
        check_roster(config, forgotten)
    # Each method is imported when it is needed, since its libraries take seconds to load.
    if isinstance(config, ShardedConfig):
        from trl_unlearn.methods.sharded.method import assemble_sharded
        from trl_unlearn.methods.sharded.partition import Sharding

        sharding = Sharding(config, user_objects, user_filter, device, cleanup, resumed)
        setup = assemble_sharded(sharding, seeds, is_new)
    elif isinstance(config, DqnConfig | PlannerConfig):
        from trl_unlearn.methods.rl.online import assemble_agents

        setup = assemble_agents(config, seeds, user_objects, user_filter, device, cleanup, resumed)
    elif isinstance(config, ImitationConfig):
        from trl_unlearn.methods.mentored.method import assemble_mentored

        setup = assemble_mentored(
            config, seeds, user_objects, user_filter, device, cleanup, resumed
        )
    elif isinstance(config, NoisyConfig):
        from trl_unlearn.methods.noisy.building import assemble_noisy

        is_fitted = resumed is not None and resumed.checkpoint.exists()
        setup = assemble_noisy(
            config, seeds, user_objects, user_filter, device, cleanup, is_new, is_fitted
        )
    elif isinstance(config, BayesConfig):
        from trl_unlearn.methods.bayes.building import assemble_bayes

        setup = assemble_bayes(config, seeds, user_objects, user_filter, device, resumed)
    else:
        from trl_unlearn.methods.reward.building import assemble_rewards

        setup = assemble_rewards(config, seeds, user_filter, device, resumed, group)
    return Runner(configs, setup, device)


class Runner:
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
        checkpointers = [self._open(member, folder) for member, folder in enumerate(folders)]
        trainer = Trainer(job, checkpointers, self.schedule)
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
                    if signals or (
                        logged and callback and not self._may_go_on(callback, checkpointers)
                    ):
                        break
            except MentorError:
                if not signals:
                    trainer.save()
                    raise
            trainer.save()
        return job.step >= until and not trainer.owes_report

    def _may_go_on(self, callback: Callback, checkpointers: Sequence[Checkpointer]) -> bool:
        answers = [
            callback(Report(config.seed, self._job.step, self._steps, dict(checkpointer.metrics)))
            for config, checkpointer in zip(self._configs, checkpointers, strict=True)
        ]
        return all(answer is None or answer for answer in answers)

    def _open(self, member: int, folder: RunFolder) -> Checkpointer:
        config = self._configs[member]
        self._setup.save_inputs(folder)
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
        return Checkpointer(folder, config.model_dump(), facts, checkpoint)
