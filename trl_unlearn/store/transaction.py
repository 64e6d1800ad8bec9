"""Replaces many files of a run atomically.

The new files are staged in a folder inside the run. Writing the list of files to remove is the
commit. Before it, the run is unchanged; after it, whoever next opens the run finishes the moves.
"""

import shutil
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.files import flush_folder
from trl_unlearn.core.format_1.files import commit_record
from trl_unlearn.core.stored import read_json, write_json
from trl_unlearn.store.events import HPARAMS_FILE, PREFIX
from trl_unlearn.store.run_folder import BusyError, RunFolder

# How long a reader waits for another process to move a committed change into place.
COMMIT_SECONDS = 30


def _files(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.is_file())


def _output_folders(run: RunFolder) -> list[Path]:
    return [run.snapshots, run.blocks, run.inputs, run.audit, run.private_events]


def _written(run: RunFolder) -> set[Path]:
    """Return the files that a rewrite may not overwrite, and any left by a killed write."""
    partial = [*run.path.glob(".*.partial"), *run.private.glob(".*.partial")]
    files = {path for folder in (*_output_folders(run), *partial) for path in _files(folder)}
    files |= {run.rows("train"), run.rows("test"), *run.private.glob(run.source_log("*").name)}
    files |= {run.pairs("train"), run.pairs("test"), run.demonstrations}
    files |= set(run.private.glob(f"{run.model_rows.stem}*.safetensors"))
    files |= {run.checkpoint, run.phase, run.log, run.coins, run.private_config, run.start}
    files |= {run.plan, run.counts, run.scaling}
    for place in (run.path, run.mean):
        files |= {place / HPARAMS_FILE, *place.glob(PREFIX + "*")}
    return files


def require_no_links(root: RunFolder, runs: Sequence[RunFolder]) -> None:
    """Refuse symlinks inside a run: replacing one would leave the data where it points."""
    for run in {root, *runs}:
        parts = {run.path, run.private, *_output_folders(run), run.receipts, run.receipt_copies}
        parts |= {run.config, run.summary, run.model, run.start, run.mean}
        parts |= {run.parent_copies, *run.parent_copies.glob("*")}
        for path in sorted((parts | _written(run)) - {root.path}):
            if path.is_symlink():
                raise UserError(
                    f"{path} is a link, and a deletion would not reach what it points to: "
                    "move that into the run"
                )


class Transaction:
    """Stages, commits and applies a change to a run. The caller must hold the run's lock."""

    def __init__(self, folder: RunFolder) -> None:
        self._root = folder.path
        self._area, self._commit = folder.staging, folder.staging / "remove.json"
        self.staged = RunFolder(self._area / "new")

    @property
    def is_committed(self) -> bool:
        return self._commit.exists()

    def begin(self) -> None:
        self.discard()
        self._area.mkdir(mode=0o700)
        self.staged.path.mkdir()

    def discard(self) -> None:
        if self._area.exists():
            shutil.rmtree(self._area)

    def settle(self) -> None:
        """Finish what a killed process committed, or else remove the rows that it had staged."""
        if self.is_committed:
            self.finish()
        self.discard()

    def commit(self, runs: Sequence[RunFolder], kept: Collection[Path]) -> None:
        """Commit the staged files. Training's old files in `runs` will go, except those `kept`."""
        written = {path for run in runs for path in _written(run) if path.exists()}
        old = {path.relative_to(self._root) for path in written.difference(kept)}
        new = {path.relative_to(self.staged.path) for path in _files(self.staged.path)}
        for folder in {(self.staged.path / path).parent for path in new}:
            flush_folder(folder)
        write_json(self._commit, {"remove": sorted(path.as_posix() for path in old - new)})
        flush_folder(self._area)

    def finish(self) -> None:
        """Apply a committed change. This can be interrupted anywhere and called again."""
        names = list(map(Path, read_json(self._commit, commit_record, remove=list)["remove"]))
        if any(name.is_absolute() or ".." in name.parts for name in names):
            raise UserError(f"{self._commit} is damaged: it names a file outside the run")
        changed = set()
        for name in names:
            (self._root / name).unlink(missing_ok=True)
            changed.add((self._root / name).parent)
        # A receipt vouches for the rest, so it comes last.
        staged = sorted(_files(self.staged.path), key=lambda each: each.parent.name == "receipts")
        for path in staged:
            target = self._root / path.relative_to(self.staged.path)
            for folder in reversed(target.relative_to(self._root).parents):
                mode = 0o700 if folder.name == "private" else 0o777
                (self._root / folder).mkdir(mode, exist_ok=True)
            changed.add(path.replace(target).parent)
        for run in map(RunFolder, (self._root, *self._root.glob("seed_*"))):
            # An emptied folder may be named after a person.
            for folder in sorted(run.inputs.rglob("*/"), reverse=True):
                if not any(folder.iterdir()):
                    folder.rmdir()
        for folder in filter(Path.exists, changed):
            flush_folder(folder)
        self._commit.unlink()
        self.discard()


def finish_deletion(folder: RunFolder) -> None:
    """Wait for a committed change to the run's files, or finish it if its process was killed.

    The change may be to the run that this is a seed of.
    """
    deadline = time.monotonic() + COMMIT_SECONDS
    for each in (folder, RunFolder(folder.path.resolve().parent)):
        transaction = Transaction(each)
        while transaction.is_committed:
            try:
                with each.locked(wait=0.05):
                    transaction.settle()
            except BusyError:
                if time.monotonic() > deadline:
                    raise
            except OSError as error:
                raise UserError(
                    f"a change to {each.path} cannot be finished: {error.strerror}"
                ) from error
