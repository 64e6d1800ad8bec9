"""Builds a deletion's receipt, and stores in the run the part that reveals nothing of the users."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.files import write_text
from trl_unlearn.core.people import Forgotten
from trl_unlearn.core.state import State
from trl_unlearn.core.stored import file_hash, write_json
from trl_unlearn.core.version import VERSION
from trl_unlearn.store.export_records import exports_to_recall, iso_date, withhold_ids, without_ids
from trl_unlearn.store.mentions import keys_that_mention, mentions
from trl_unlearn.store.opening import seed_folders
from trl_unlearn.store.receipts import read_receipt, receipt_files
from trl_unlearn.store.run_configs import read_config
from trl_unlearn.store.run_folder import RunFolder, enclosing
from trl_unlearn.unlearning.receipt_text import receipt_text

OUTSIDE = [
    "your own files: the data, the config that the run was started from, and any that you put in "
    "its folder",
    "backups and other copies of the run, and what the file system keeps of a deleted file",
    "models that were copied by hand, and what a running TensorBoard has read",
]
NAMES_THEM = (
    "another run whose folder is named after a forgotten person, and this run's note of that "
    "name: the operator's copy says which"
)
# A cost shows when a person came or how many records they had, and a model's hash confirms a
# guess at those records.
OPERATOR_ONLY = ("cost", "records", "episodes_replayed", "replaced_model_sha256")
# How a Bayesian run forgot depends on which rows were theirs.
BAYESIAN_CHOICES = ("method", "lambda")


class DeletionOutcome(NamedTuple):
    """A method's result. `claim` has a `reason` if inexact; `told` is for the operator alone."""

    claim: Mapping[str, Any]
    relative_to: str
    told: Mapping[str, Any]
    outside: Sequence[str] = ()


class RequestDetails(NamedTuple):
    """What a receipt says about the request itself, with no id in it.

    `meaning` explains a deletion by row, and `outside` lists what the request cannot reach.
    `records` counts the users' rows, votes and episodes, in the seed that has the most.
    """

    reference: str | None = None
    people: int = 0
    meaning: str | None = None
    records: int | None = None
    outside: Sequence[str] = ()


def model_hashes(folder: RunFolder) -> dict[str, str]:
    """Return the SHA-256 of each seed's model, by its path in the run."""
    models = (own.model for own in seed_folders(folder, read_config(folder)))
    return {
        path.relative_to(folder.path).as_posix(): file_hash(path)
        for path in models
        if path.exists()
    }


def file_receipt(
    folder: RunFolder, staged: RunFolder, outcome: DeletionOutcome, details: RequestDetails
) -> State:
    """Add the receipt to the run's `staged` files, and return the operator's copy."""
    forgotten, earlier = staged.read_forgotten(), receipt_files(folder)
    named_in = keys_that_mention(read_config(staged), forgotten)
    receipt = {
        "date": iso_date(),
        "run": folder.path.resolve().name,
        "version": VERSION,
        "reference": details.reference,
        "users": sorted(forgotten.hashes - folder.read_forgotten().hashes),
        "people": details.people,
        "meaning": details.meaning,
        "guarantee": "approximate" if "reason" in outcome.claim else "exact",
        "exports_to_recall": exports_to_recall(folder),
        **outcome.claim,
        "relative_to": outcome.relative_to,
        "model_sha256": model_hashes(staged),
        "audit": None,
        "outside": [
            *OUTSIDE,
            *(f"the config's {key}, in which you wrote a forgotten id" for key in named_in),
            *details.outside,
            *outcome.outside,
        ],
        "records": details.records,
        "replaced_model_sha256": model_hashes(folder),
        **outcome.told,
    }
    withhold_ids(folder, staged, forgotten)
    for path in earlier:
        # Its model held the people who are forgotten now.
        kept = _stored_part(read_receipt(path), forgotten, ["model_sha256"])
        left = [each.suffix for each in folder.receipts.glob(f"{path.stem}.*")]
        write_receipt(staged, path.name, kept, left)
    name = f"{int(earlier[-1].stem) + 1 if earlier else 1:04d}.json"
    write_receipt(staged, name, _stored_part(receipt, forgotten))
    return receipt | {"receipt": str(folder.receipts / name)}


def _stored_part(receipt: State, forgotten: Forgotten, dropped: Collection[str] = ()) -> State:
    dropped = {*dropped, *OPERATOR_ONLY, *(BAYESIAN_CHOICES if "kept" in receipt else ())}
    stored = {key: value for key, value in receipt.items() if key not in dropped}
    for key in ("reference", "run"):
        if mentions(stored.get(key) or "", forgotten):
            stored[key] = "(withheld, since it names a forgotten person)"
    stored["outside"] = [
        NAMES_THEM if mentions(_path_in(line), forgotten) else line for line in stored["outside"]
    ]
    if exports := stored.get("exports_to_recall"):
        stored["exports_to_recall"] = [
            each | {"path": without_ids(each["path"], forgotten)} for each in exports
        ]
    return stored


def _path_in(line: str) -> str:
    """Return the path that starts a receipt's line about another run."""
    found = re.match(r"(.*?)(?:, which |, and what this run|, another run| of the same)", line)
    return found[1] if found else ""


def write_receipt(
    run: RunFolder, name: str, receipt: State, suffixes: Collection[str] = (".json", ".txt")
) -> None:
    """Write a receipt's private copy, and a public one for each of `suffixes`."""
    run.make_private()
    for folder in (run.receipt_copies, run.receipts):
        folder.mkdir(exist_ok=True)
    write_json(run.receipt_copies / name, receipt)
    if ".json" in suffixes:
        write_json(run.receipts / name, receipt)
    if ".txt" in suffixes:
        write_text((run.receipts / name).with_suffix(".txt"), receipt_text(receipt))


def file_audit(folder: RunFolder, audited: Mapping[str, str], audit: State) -> Path | None:
    """Add an audit's finding to the last receipt, if that is for the `audited` models."""
    if not receipt_files(folder):
        return None
    with folder.locked():
        last = receipt_files(folder)[-1]
        if (receipt := read_receipt(last)).get("model_sha256") != audited:
            return None
        write_receipt(folder, last.name, receipt | {"audit": audit})
    return folder.receipts / last.name


def operators_file(out: str | os.PathLike[str]) -> Path:
    """Check before the deletion that the operator's copy of the receipt can be written to `out`."""
    path = Path(out).expanduser()
    if runs := enclosing(path):
        raise UserError(f"{path} is inside {runs[0].path}, where the operator's copy must not stay")
    if path.exists():
        raise UserError(f"{path} exists: choose a new file for the receipt")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UserError(f"cannot write {path}: {path.parent} is not a folder that can be written")
    return path
