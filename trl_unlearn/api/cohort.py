"""Trains the seeds of a run that stand at the same step, from there to the end."""

from collections.abc import Sequence
from contextlib import ExitStack

from trl_unlearn.api.assembly import assemble_agents
from trl_unlearn.api.machine import library_versions, resolve_device, using_threads
from trl_unlearn.api.progress import mean_metrics, progress_bar
from trl_unlearn.api.provided import Provided
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.core.report import Callback, Report
from trl_unlearn.core.state import load_state
from trl_unlearn.training.recorder import Recorder
from trl_unlearn.training.run_folder import RunFolder
from trl_unlearn.training.signals import deferred_signals
from trl_unlearn.training.trainer import Trainer


class Cohort:
    """Building it writes nothing. `configs` differ in their seed alone.

    `resumed` is the folder of one of them, unless the run is new.
    """

    def __init__(
        self,
        configs: Sequence[Config],
        provided: Provided,
        cleanup: ExitStack,
        resumed: RunFolder | None = None,
    ) -> None:
        self._configs, self._config = configs, configs[0]
        self._device = resolve_device(self._config.device)
        cleanup.enter_context(using_threads(self._config.threads))
        seeds = [config.seed for config in configs]
        if isinstance(self._config, DqnConfig):
            setup = assemble_agents(
                self._config, seeds, provided, self._device, cleanup, resumed is None
            )
        else:
            # Imported here, since Opacus takes seconds to load.
            from trl_unlearn.api.reward_assembly import assemble_rewards

            setup = assemble_rewards(self._config, seeds, self._device, resumed)
        self._setup, self._job, self._steps = setup, setup.job, setup.schedule.steps

    def train(
        self, folders: Sequence[RunFolder], callback: Callback | None, progress: bool
    ) -> bool:
        """Returns whether it reached the last step."""
        job, label = self._job, self._setup.label
        recorders = [self._open(member, folder) for member, folder in enumerate(folders)]
        trainer = Trainer(job, recorders, self._setup.schedule)

        with (
            deferred_signals() as signals,
            progress_bar(label, job.step, self._steps, progress) as show,
        ):
            for logged in trainer.stretches():
                show(
                    job.step, mean_metrics([each.metrics for each in recorders]) if logged else None
                )
                if signals or (logged and callback and not self._may_go_on(callback, recorders)):
                    break
            trainer.save()
        return job.step == self._steps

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
