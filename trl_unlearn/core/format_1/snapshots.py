"""Reads format 1 shard snapshots, which did not record their floating-point environment."""

from collections.abc import Mapping
from typing import Any


def arithmetic_of(snapshot: Mapping[str, Any]) -> list[Any]:
    """Return each floating-point environment that a shard was trained in. None is unknown."""
    return list(snapshot.get("arithmetic", [None]))
