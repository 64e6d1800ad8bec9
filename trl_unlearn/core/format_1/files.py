"""Files without checksums, and the shapes that they had."""

from typing import Any


def is_unchecked(entries: Any, marks: tuple[str, ...]) -> bool:
    """Whether a file is of format 1, which has no checksum to verify.

    A later file has its format or a checksum in two places, so one flipped bit cannot hide both.
    """
    if not isinstance(entries, dict):
        return True
    return entries.get("format_version", 1) == 1 and entries.keys().isdisjoint(marks)


def commit_record(names: Any) -> Any:
    """A transaction's record was the bare list of the files to remove."""
    return {"remove": names} if isinstance(names, list) else names
