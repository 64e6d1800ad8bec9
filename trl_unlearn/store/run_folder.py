"""The files of a run, and who may write them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.files import staging_folder
from trl_unlearn.core.people import Forgotten
from trl_unlearn.core.stored import damaged, read_json, write_json


class BusyError(UserError):
    """Another process holds the run's lock."""


@dataclass(frozen=True)
class RunFolder:
    """A folder is a run from the moment it has a config; all else can be made from that."""

    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def private(self) -> Path:
        return self.path / "private"

    @property
    def private_config(self) -> Path:
        """The keys of the config that name people."""
        return self.private / "config.json"

    @property
    def model_rows(self) -> Path:
        """The parts of the model that are people's rows, such as a gate's remembered states."""
        return self.private / "model_rows.safetensors"

    @property
    def exports(self) -> Path:
        return self.private / "exports"

    @property
    def checkpoint(self) -> Path:
        return self.private / "checkpoint.safetensors"

    @property
    def inputs(self) -> Path:
        """The folder in which a method from another package keeps its copy of the data."""
        return self.private / "inputs"

    @property
    def snapshots(self) -> Path:
        return self.private / "snapshots"

    @property
    def log(self) -> Path:
        return self.private / "log.safetensors"

    def source_log(self, number: int | str) -> Path:
        return self.private / f"source_{number}.safetensors"

    @property
    def start(self) -> Path:
        return self.private / "start.safetensors"

    @property
    def demonstrations(self) -> Path:
        return self.private / "demonstrations.safetensors"

    @property
    def built_from(self) -> Path:
        return self.path / "built_from.json"

    @property
    def used_by(self) -> Path:
        return self.private / "used_by"

    @property
    def parent_copies(self) -> Path:
        return self.private / "parents"

    @property
    def coins(self) -> Path:
        return self.private / "coins"

    @property
    def receipts(self) -> Path:
        return self.path / "receipts"

    @property
    def receipt_copies(self) -> Path:
        return self.private / "receipts"

    @property
    def staging(self) -> Path:
        return self.path / ".forgetting"

    @property
    def backbone(self) -> Path:
        return self.path / "backbone"

    def pairs(self, split: str) -> Path:
        return self.private / f"{split}_pairs.safetensors"

    def rows(self, split: str) -> Path:
        return self.private / f"{split}_rows.safetensors"

    @property
    def audit(self) -> Path:
        return self.private / "audit"

    def make_private(self) -> None:
        self.private.mkdir(mode=0o700, exist_ok=True)

    @property
    def _forgotten(self) -> Path:
        return self.private / "forgotten.json"

    def read_forgotten(self) -> Forgotten:
        if not self._forgotten.exists():
            return Forgotten()
        stored = read_json(self._forgotten, key=str, hashes=list)
        try:
            keys = stored["key"], *stored.get("other_keys", ())
            key, *others = (bytes.fromhex(each).hex() for each in keys)
            alike = frozenset(stored.get("likenesses", ()))
            return Forgotten(key, frozenset(stored["hashes"]), frozenset(others), alike)
        except (ValueError, TypeError) as error:
            raise damaged(self._forgotten, error) from error

    def write_forgotten(self, forgotten: Forgotten) -> None:
        if forgotten.hashes:
            self.make_private()
            stored = {"key": forgotten.key, "hashes": sorted(forgotten.hashes)}
            stored["other_keys"] = sorted(forgotten.other_keys)
            stored["likenesses"] = sorted(forgotten.likenesses)
            write_json(self._forgotten, stored)

    @property
    def sweep_plan(self) -> Path:
        """Only a sweep's folder has it."""
        return self.path / "sweep.json"

    @property
    def is_sweep(self) -> bool:
        """Other tools write a sweep.json too."""
        return self.sweep_plan.is_file() and any(self.path.glob("run_*/config.yaml"))

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    def of_seed(self, seed: int) -> "RunFolder":
        return RunFolder(self.path / f"seed_{seed}")

    def require_unused(self) -> None:
        """What a process leaves if it dies before it writes the config does not count."""
        if self.config.exists():
            raise UserError(
                f"{self.path} already holds a run: `resume` it, or choose another folder"
            )
        leftovers = {self.lock, staging_folder(self.config)}
        earlier = {self._forgotten, self.private_config}
        earlier |= set(map(staging_folder, earlier))
        if self.private.is_dir() and set(self.private.iterdir()) <= earlier:
            leftovers.add(self.private)
        if self.path.exists() and (not self.path.is_dir() or set(self.path.iterdir()) - leftovers):
            raise UserError(f"{self.path} exists and is not an empty folder: choose another")

    def require_no_export(self) -> None:
        """An export that needs this package has a config and a model too, but no history."""
        if self.model.exists() and not self.summary.exists() and not self.checkpoint.exists():
            raise UserError(f"{self.path} is an export, or has lost its summary.json and private/")

    def require_run(self) -> None:
        if not self.config.is_file():
            if self.sweep_plan.exists():
                raise UserError(
                    f"{self.path} is a sweep: `sweep`, `compare` and `forget` take it whole, and "
                    "other commands each of the run_ folders in it"
                )
            reason = "it has no config.yaml" if self.path.exists() else "it does not exist"
            if inner := min(self.path.glob("*/config.yaml"), default=None):
                reason += f"; name the runs in it, such as {inner.parent}"
            raise UserError(f"{self.path} is not a run folder: {reason}")
        self.read_summary()

    @contextmanager
    def locked(self, wait: float = 0) -> Iterator[None]:
        """Make the folder and be its one writer, after waiting up to `wait` seconds for another.

        The system lets go if the process dies.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.lock).acquire(timeout=wait)
        except Timeout:
            raise BusyError(f"{self.path} is being written by another process") from None
        except OSError as error:
            raise UserError(f"{self.path} cannot be written: {error.strerror}") from error
        with held:
            yield

    def read_summary(self) -> dict[str, Any]:
        """Empty until the first checkpoint."""
        if not self.summary.exists():
            return {}
        needed = {"format_version": int, "step": int, "finished": bool, "metrics": dict}
        return read_json(self.summary, **needed)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary, summary)


def enclosing_run(path: Path) -> Path | None:
    """Return the run that a new file there would be part of."""
    for place in (path.resolve(), *path.resolve().parents):
        run = RunFolder(place)
        if run.config.is_file() and (run.summary.exists() or run.lock.exists()):
            return place
    return None


def enclosing_sweep(path: Path) -> Path | None:
    """Return the sweep that a new file there would be part of."""
    places = (path.resolve(), *path.resolve().parents)
    return next((place for place in places if RunFolder(place).is_sweep), None)
