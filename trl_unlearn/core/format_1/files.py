"""Recognises format 1 files, which have no checksums, and upgrades their layout."""

from typing import Any


def is_unchecked(entries: Any, marks: tuple[str, ...]) -> bool:
    """Return whether a file is of format 1, and so has no checksum to verify.

    A later file has both a version and a checksum, or two checksums, so one flipped bit cannot make
    it pass for format 1.
    """
    if not isinstance(entries, dict):
        return True
    return entries.get("format_version", 1) == 1 and entries.keys().isdisjoint(marks)


def commit_record(names: Any) -> Any:
    """Upgrade a transaction's record, which was the bare list of the files to remove."""
    return {"remove": names} if isinstance(names, list) else names
