"""The layout of a run folder, and the lock that gives it one writer at a time."""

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
class _Inside:
    """An attribute of `RunFolder` whose value is this path inside the folder."""

    relative: str

    def __get__(self, folder: "RunFolder", _owner: type) -> Path:
        return folder.path / self.relative


@dataclass(frozen=True)
class RunFolder:
    """The paths of a run's files, with its summary, its forgotten users and its lock."""

    path: Path

    config = _Inside("config.yaml")
    summary = _Inside("summary.json")
    model = _Inside("model.safetensors")
    built_from = _Inside("built_from.json")  # Links to parent runs.
    receipts = _Inside("receipts")
    staging = _Inside(".forgetting")  # Where a transaction writes the new files.
    backbone = _Inside("backbone")
    mean = _Inside("mean")  # The TensorBoard run of the seeds' mean.
    sweep_plan = _Inside("sweep.json")  # Only a sweep's folder has it.
    lock = _Inside(".lock")
    private = _Inside("private")
    private_config = _Inside("private/config.json")  # The config's keys that name people.
    model_rows = _Inside("private/model_rows.safetensors")  # Parts that are people's rows.
    private_events = _Inside("private/events")  # TensorBoard pictures that show people's rows.
    exports = _Inside("private/exports")
    checkpoint = _Inside("private/checkpoint.safetensors")
    blocks = _Inside("private/blocks")  # The checkpoint's replay of images.
    phase = _Inside("private/phase.safetensors")  # The checkpoint of the work before step 0.
    plan = _Inside("private/plan.json")  # A private reward run's, beside its exact counts.
    counts = _Inside("private/counts.json")
    scaling = _Inside("private/scaling.safetensors")
    inputs = _Inside("private/inputs")  # Where a method from another package copies its data.
    snapshots = _Inside("private/snapshots")
    log = _Inside("private/log.safetensors")  # The run's copy of its logged episodes.
    start = _Inside("private/start.safetensors")  # Pretrained weights.
    demonstrations = _Inside("private/demonstrations.safetensors")
    used_by = _Inside("private/used_by")  # Links to child runs.
    parent_copies = _Inside("private/parents")
    coins = _Inside("private/coins")  # The secret seed of a deletion in progress.
    receipt_copies = _Inside("private/receipts")
    audit = _Inside("private/audit")
    _forgotten = _Inside("private/forgotten.json")

    def source_log(self, number: int | str) -> Path:
        return self.private / f"source_{number}.safetensors"

    def pairs(self, split: str) -> Path:
        return self.private / f"{split}_pairs.safetensors"

    def rows(self, split: str) -> Path:
        return self.private / f"{split}_rows.safetensors"

    def make_private(self) -> None:
        self.private.mkdir(mode=0o700, exist_ok=True)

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
    def is_run(self) -> bool:
        """Whether training has begun here. A config.yaml alone may be the user's own."""
        return self.config.is_file() and (self.summary.exists() or self.lock.exists())

    @property
    def was_sweep(self) -> bool:
        """Whether a sweep was made here. In a run's folder, a sweep.json is another tool's."""
        return self.is_sweep or (self.sweep_plan.is_file() and not self.summary.exists())

    @property
    def is_sweep(self) -> bool:
        """Whether this is a sweep's folder. A sweep.json alone may be another tool's."""
        return self.sweep_plan.is_file() and any(self.path.glob("run_*/config.yaml"))

    def of_seed(self, seed: int) -> "RunFolder":
        return RunFolder(self.path / f"seed_{seed}")

    def require_unused(self) -> None:
        """Refuse a folder with contents, except those of a process that died before its config."""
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
        """Refuse an export, which may have a config and a model too, but no summary."""
        if self.model.exists() and not self.summary.exists() and not self.checkpoint.exists():
            raise UserError(f"{self.path} is an export, or has lost its summary.json and private/")

    def require_model(self) -> None:
        if not self.model.exists():
            raise UserError(f"{self.path} has no model yet: `resume` trains it")

    def require_finished(self) -> None:
        if not self.read_summary().get("finished"):
            raise UserError(f"{self.path} has not finished training: `resume` it first")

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
        """Create and lock the folder, waiting up to `wait` seconds. A crash releases the lock."""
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
        """Read summary.json, or return an empty dict before the first checkpoint."""
        if not self.summary.exists():
            return {}
        needed = {"format_version": int, "step": int, "finished": bool, "metrics": dict}
        return read_json(self.summary, **needed)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary, summary)


def enclosing(path: Path) -> list[RunFolder]:
    """List the runs and sweeps that a new file at `path` would be part of, innermost first."""
    places = map(RunFolder, (path.resolve(), *path.resolve().parents))
    return [each for each in places if each.is_run or each.is_sweep]
