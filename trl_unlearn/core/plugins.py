"""Finds the methods that other packages register as entry points."""

import functools
from importlib import metadata
from typing import Any

from trl_unlearn.core.errors import UserError

GROUP = "trl_unlearn.methods"


def installed_methods() -> dict[str, metadata.EntryPoint]:
    return {each.name.lower(): each for each in metadata.entry_points(group=GROUP)}


@functools.cache  # Each look-up searches the import path.
def load_method_class(name: str) -> Any:
    entry = installed_methods()[name]
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        raise UserError(f"method {name} cannot be imported from {entry.value}: {error}") from error
