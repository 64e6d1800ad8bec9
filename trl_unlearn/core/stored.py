"""Reads and writes a run's JSON files, and the checksums that detect damage to stored files."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.files import write_text
from trl_unlearn.core.format_1.files import is_unchecked
from trl_unlearn.core.version import FORMAT_VERSION

CHECKSUM, TENSOR_CHECKSUM = "checksum", "tensor_checksum"
FOLDER_CHECKSUMS = "checksums.json"
MISMATCH = "its checksum does not match"


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"{path} is damaged or is not from a run ({cause}): restore it from a backup")


def with_checksum(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries with a checksum of their values, which ignores order and whitespace."""
    plain = json.loads(json.dumps({key: entries[key] for key in entries if key != CHECKSUM}))
    digest = hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
    return {**plain, CHECKSUM: digest[:16]}


class Stored(dict[str, Any]):
    """The verified entries of one file. Looking up a missing key reports the file as damaged."""

    def __init__(self, path: Path, entries: Any) -> None:
        if not isinstance(entries, dict):
            raise damaged(path, "it holds no named entries")
        if not isinstance(version := entries.get("format_version", FORMAT_VERSION), int):
            raise damaged(path, "its format_version is not a number")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}: "
                "upgrade trl_unlearn"
            )
        is_checked = not is_unchecked(entries, (CHECKSUM, TENSOR_CHECKSUM))
        if is_checked and entries.get(CHECKSUM) != with_checksum(entries)[CHECKSUM]:
            raise damaged(path, MISMATCH)
        super().__init__(entries)
        self.pop(CHECKSUM, None)
        self._path = path

    def __missing__(self, key: str) -> Any:
        raise damaged(self._path, f"it has no {key!r}")


def write_json(path: Path, entries: Mapping[str, Any]) -> None:
    """Write `entries` atomically, with the format version and a checksum."""
    stored = with_checksum({**entries, "format_version": FORMAT_VERSION})
    write_text(path, json.dumps(stored, indent=2) + "\n")


def read_json(
    path: Path, upgrade: Callable[[Any], Any] = lambda entries: entries, /, **needed: type
) -> Stored:
    """Read and verify a JSON file. `needed` gives the entries that it must have, and their types.

    `upgrade` is applied to what the file holds if it is of format 1.
    """
    try:
        entries = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except (RecursionError, ValueError) as error:
        raise damaged(path, error) from error
    stored = Stored(path, upgrade(entries) if is_unchecked(entries, (CHECKSUM,)) else entries)
    for key, kind in needed.items():
        if not isinstance(stored[key], kind):
            raise damaged(path, f"its {key!r} is no {kind.__name__}")
    return stored


def is_ours(path: Path) -> bool:
    """Return whether `write_json` wrote this file, and it has not changed since."""
    try:
        entries = json.loads(path.read_bytes())
    except (OSError, RecursionError, ValueError):
        return False
    return isinstance(entries, dict) and entries == with_checksum(entries)


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file, as `sha256sum` prints it."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def seal_folder(folder: Path) -> None:
    """Record a checksum of each file in a folder that another library wrote."""
    paths = {path for path in folder.rglob("*") if path.is_file()} - {folder / FOLDER_CHECKSUMS}
    hashes = {path.relative_to(folder).as_posix(): file_hash(path) for path in sorted(paths)}
    write_json(folder / FOLDER_CHECKSUMS, {"files": hashes})


def verify_folder(folder: Path) -> None:
    """Check each file that `seal_folder` recorded. A folder that was never sealed passes."""
    if (folder / FOLDER_CHECKSUMS).exists():
        for name, expected in read_json(folder / FOLDER_CHECKSUMS, files=dict)["files"].items():
            if file_hash(folder / name) != expected:
                raise damaged(folder / name, MISMATCH)
