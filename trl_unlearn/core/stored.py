"""Reading back a run's own files, which may be damaged, or from a newer release."""

import json
from pathlib import Path
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.version import FORMAT_VERSION


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"{path} is damaged or is not from a run ({cause}): restore it from a backup")


class Stored(dict[str, Any]):
    """What one file holds. To ask for an entry that it lacks is to find it damaged."""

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
        super().__init__(entries)
        self._path = path

    def __missing__(self, key: str) -> Any:
        raise damaged(self._path, f"it has no {key!r}")


def read_json(path: Path, **needed: type) -> Stored:
    """`needed` gives the entries that it must have, and their types."""
    try:
        entries = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except (RecursionError, ValueError) as error:
        raise damaged(path, error) from error
    stored = Stored(path, entries)
    for key, kind in needed.items():
        if not isinstance(stored[key], kind):
            raise damaged(path, f"its {key!r} is no {kind.__name__}")
    return stored
