"""Records a run's exports, so that a deletion's receipt can list those to recall.

A record has only the place and date. A hash of the model could confirm a guess at its data.
"""

import glob
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.files import flush_folder, staging_folder
from trl_unlearn.core.format_1.lineage import unrecorded_exports
from trl_unlearn.core.people import Forgotten
from trl_unlearn.core.stored import read_json, write_json
from trl_unlearn.store.lineage import Way, revision_of
from trl_unlearn.store.mentions import mentions
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.transaction import Transaction

# The file in an export that has its record's token.
MANIFEST = "export.json"
WAIT_SECONDS = 30
# In a recorded path, this stands for a name that spelt a forgotten id.
WITHHELD = "*"


class OvertakenError(Exception):
    """Raised when a run forgets someone while its model is being exported."""


def exports_to_recall(folder: RunFolder) -> list[dict[str, Any]]:
    """List the exports of a run and its seeds, each with `path`, `date` and `present`.

    `earlier` has the dates of others that stood in the same place, and that no receipt has named.
    Call it while the deletion's transaction is open: from then on, no export can finish.
    """
    root, by_path = RunFolder(folder.path.resolve()), dict[Path, list[dict[str, Any]]]()
    for own in (root, *map(RunFolder, sorted(root.path.glob("seed_*")))):
        if own.exports.is_dir():
            with RunFolder(own.exports).locked(WAIT_SECONDS):
                for file in sorted(own.exports.glob("*.json")):
                    record = read_json(file, relative=str, absolute=str, date=str, revision=str)
                    way = Way(relative=record["relative"], absolute=record["absolute"])
                    for path, present in _locate(file.stem, way.ends(own)).items():
                        by_path.setdefault(path, []).append(record | {"present": present})
    listed = {path: _entry(path, records) for path, records in by_path.items()}
    for path in unrecorded_exports(root.path):
        date = iso_date(path.stat().st_mtime)
        listed.setdefault(path, {"path": str(path), "date": date})["present"] = True
    return sorted(listed.values(), key=lambda each: (each["date"], each["path"]))


def _locate(token: str, ends: list[RunFolder]) -> dict[Path, bool]:
    """Map each place where an export is, even if renamed, to True; or its last place to False."""
    places = [at for end in ends for at in _expand_withheld(end.path)]
    beside = {file.parent for at in places for file in at.parent.glob(f"*/{MANIFEST}")}
    found = {at: True for at in sorted(beside) if _token_in(at) == token}
    # A killed export leaves its files here.
    found |= {at: True for at in map(staging_folder, places) if at.exists()}
    # One whose manifest is lost or damaged may still hold the model.
    kept = (end.path for end in ends if any(end.path.glob("*")))
    unmarked = {at: True for at in kept if _token_in(at) is None}
    return found or unmarked or {ends[-1].path: False}


def _expand_withheld(path: Path) -> list[Path]:
    """List the places that a path may mean, if a name above its last was withheld."""
    if WITHHELD not in (above := path.parent.parts[1:]):
        return [path]
    pattern = "/".join(name if name == WITHHELD else glob.escape(name) for name in above)
    return [folder / path.name for folder in Path(path.anchor).glob(pattern)]


def without_ids(path: str, forgotten: Forgotten) -> str:
    """Withhold each name in a path that spells a forgotten id."""
    names = (WITHHELD if mentions(name, forgotten) else name for name in Path(path).parts)
    return Path(*names).as_posix()


def withhold_ids(folder: RunFolder, staged: RunFolder, forgotten: Forgotten) -> None:
    """Stage a redacted copy of each record whose path has a forgotten id. Its token remains."""
    for own in (folder, *map(RunFolder, folder.path.glob("seed_*"))):
        for file in own.exports.glob("*.json"):
            record = read_json(file, relative=str, absolute=str)
            way = {key: without_ids(record[key], forgotten) for key in Way.model_fields}
            if any(Path(way[key]) != Path(record[key]) for key in way):
                target = staged.path / file.relative_to(folder.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                write_json(target, record | way)


def _token_in(export: Path) -> str | None:
    try:
        return str(read_json(export / MANIFEST, token=str)["token"])
    except UserError:
        return None


def _entry(path: Path, records: list[dict[str, Any]]) -> dict[str, Any]:
    *older, last = sorted(records, key=lambda each: (each["present"], each["date"]))
    entry = {"path": str(path), "date": last["date"], "present": last["present"]}
    earlier = [each["date"] for each in older if each["revision"] == last["revision"]]
    return entry | ({"earlier": earlier} if earlier else {})


def iso_date(timestamp: float | None = None) -> str:
    """Format a time, by default the present, as receipts and exports are dated."""
    return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(timestamp))


@contextmanager
def recording(own: RunFolder, target: Path, token: str, revision: str) -> Iterator[str]:
    """Record an export before any of it is written, and yield its date.

    The record is taken back if the export fails, but stays if the process is killed.
    """
    file, date = own.exports / f"{token}.json", iso_date()
    way = Way.between(own, RunFolder(target)).model_dump()
    try:
        own.make_private()
        own.exports.mkdir(exist_ok=True)
        write_json(file, way | {"date": date, "revision": revision})
        flush_folder(own.exports)
    except OSError as error:
        raise UserError(
            f"{own.path} cannot be written ({error.strerror}), so it cannot record this export, "
            "and no receipt would recall it: export as someone who may write to the run"
        ) from error
    try:
        yield date
    except BaseException:
        if _token_in(target) != token:
            with RunFolder(own.exports).locked(WAIT_SECONDS):
                file.unlink(missing_ok=True)
        raise


@contextmanager
def before_any_receipt(own: RunFolder, whole: RunFolder, revision: str) -> Iterator[None]:
    """Block deletions' receipts, or raise `OvertakenError` if one came after `revision`.

    Training holds the run's lock throughout, so that is taken only to wait for an open transaction.
    A later transaction must list the exports, which needs the lock that is held here.
    """
    with ExitStack() as locks:
        if has_waited := whole.staging.exists():
            locks.enter_context(whole.locked(WAIT_SECONDS))
        locks.enter_context(RunFolder(own.exports).locked(WAIT_SECONDS))
        is_changing = Transaction(whole).is_committed if has_waited else whole.staging.exists()
        if is_changing or revision_of(whole) != revision:
            raise OvertakenError
        yield
