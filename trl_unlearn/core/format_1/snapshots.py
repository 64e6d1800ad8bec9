"""Snapshots that do not record their arithmetic."""

from collections.abc import Mapping
from typing import Any


def arithmetic_of(snapshot: Mapping[str, Any]) -> list[Any]:
    """Return each arithmetic that a shard has been trained with, or None for an unknown one."""
    return list(snapshot.get("arithmetic", [None]))
