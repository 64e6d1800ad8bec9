"""Imports what a config names: a `module:name` path, or a method that another package registers."""

import functools
import importlib
import inspect
from importlib import metadata
from typing import Any

from trl_unlearn.core.errors import UserError

GROUP = "trl_unlearn.methods"


def import_attribute(path: str) -> object:
    """Import what `module:name` refers to. Return None if the module has no such name."""
    from trl_unlearn.core.precision import usual_defaults  # It loads torch, which takes seconds.

    module, _, name = path.partition(":")
    try:
        # What the module sets in torch would reach only the command that first imports it.
        with usual_defaults():
            return getattr(importlib.import_module(module), name, None)
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(f"cannot import the module in {path!r}: {error}") from error


def import_path(value: Any, functions: bool = False) -> str | None:
    """Return the `module:name` by which another process can import `value`, if there is one."""
    if not (isinstance(value, type) or (functions and inspect.isfunction(value))):
        return None
    is_reachable = value.__module__ != "__main__" and value.__qualname__.isidentifier()
    return f"{value.__module__}:{value.__qualname__}" if is_reachable else None


def installed_methods() -> dict[str, metadata.EntryPoint]:
    return {each.name.lower(): each for each in metadata.entry_points(group=GROUP)}


@functools.cache  # Each look-up searches the import path.
def load_method_class(name: str) -> Any:
    entry = installed_methods()[name]
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        raise UserError(f"method {name} cannot be imported from {entry.value}: {error}") from error
