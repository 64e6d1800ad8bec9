"""Writes one member's TensorBoard events, checkpoint, model and summary, consistently."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.core.personal import PRIVATE, PersonalPart
from trl_unlearn.core.state import State
from trl_unlearn.core.version import FORMAT_VERSION
from trl_unlearn.store.checkpoints import save_checkpoint, sealed_files
from trl_unlearn.store.events import EventLog
from trl_unlearn.store.model_files import save_model
from trl_unlearn.store.run_folder import RunFolder


class Checkpointer:
    """Logs and saves one member, resuming from any `checkpoint`. `facts` go into the summary.

    A checkpoint at step 0 keeps no events: those up to there are all written again.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: State,
        facts: State,
        checkpoint: State | None,
        personal_parts: Callable[[State], Iterable[PersonalPart]],
        tags: Mapping[str, str],
    ) -> None:
        checkpoint = checkpoint if checkpoint and checkpoint["step"] else None
        self.has_steps, self._personal_parts = checkpoint is not None, personal_parts
        self._folder, self._config, self._facts = folder, config, facts
        self._sealed = sealed_files(folder, checkpoint) if checkpoint else set()
        self.metrics: dict[str, float] = checkpoint["metrics"] if checkpoint else {}
        sizes: dict[str, int] = checkpoint["events"] if checkpoint else {}
        public = {name: size for name, size in sizes.items() if not name.startswith(PRIVATE)}
        self.events = EventLog(folder.path, public, tags)
        self._private: EventLog | None = None
        if folder.private_events.is_dir():
            kept = {name.removeprefix(PRIVATE): sizes[name] for name in sizes.keys() - public}
            self._private = EventLog(folder.private_events, kept)
        self._withheld: dict[str, float] = {}
        self.owes_report = bool(checkpoint and checkpoint.get("owes_report"))
        if checkpoint and checkpoint.get("withheld"):
            self.events.write(checkpoint["step"], Metrics(checkpoint["withheld"]))
        if checkpoint is None:
            self.events.write_text(0, "config", folder.config.read_text(encoding="utf-8"))

    def log(self, step: int, metrics: Metrics) -> None:
        self.metrics |= {tag: series[-1] for tag, series in metrics.series.items()}
        self.metrics |= metrics.scalars
        for tag in metrics.withdrawn:
            self.metrics.pop(tag, None)
        public = {tag: each for tag, each in metrics.images.items() if not tag.startswith(PRIVATE)}
        self.events.write(step, replace(metrics, images=public))
        for tag in sorted(metrics.images.keys() - public):
            picture = {tag.removeprefix(PRIVATE): metrics.images[tag]}
            self._private_log().write(step, Metrics(images=picture))

    def _private_log(self) -> EventLog:
        if self._private is None:
            self._folder.make_private()
            self._folder.private_events.mkdir(exist_ok=True)
            self._private = EventLog(self._folder.private_events, {})
        return self._private

    def _commit_events(self) -> dict[str, int]:
        sizes = self._private.commit() if self._private else {}
        return self.events.commit() | {PRIVATE + name: size for name, size in sizes.items()}

    def log_once_saved(self, scalars: dict[str, float]) -> None:
        """Log these scalars only after the next checkpoint is on the disk."""
        self.metrics |= scalars
        self._withheld = scalars

    def save(self, step: int, finished: bool, job_state: State, model: State, facts: State) -> None:
        """Write the checkpoint, the model and last the summary, so "finished" vouches for all."""
        self._folder.make_private()
        checkpoint = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "config": self._config,
            "metrics": self.metrics,
            "events": self._commit_events(),
            "withheld": self._withheld,
            "owes_report": self.owes_report,
            "forgotten": len(self._folder.read_forgotten().hashes),
            "job": job_state,
        }
        self._sealed = save_checkpoint(self._folder, checkpoint, self._sealed)
        if self._withheld:
            self.events.write(step, Metrics(self._withheld))
            self._withheld = {}
        save_model(self._folder, model, self._personal_parts(model))
        progress = {"step": step, "finished": finished, "model_step": model["step"]}
        self._folder.write_summary(
            self._facts | facts | progress | {"metrics": dict(sorted(self.metrics.items()))}
        )
