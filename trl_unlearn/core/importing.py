"""Classes that a config names as `module:Class`."""

import importlib

from trl_unlearn.core.errors import UserError


def import_attribute(path: str) -> object:
    """What `module:name` refers to, or None if the module has no such name."""
    module, _, name = path.partition(":")
    try:
        return getattr(importlib.import_module(module), name, None)
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(f"cannot import the module in {path!r}: {error}") from error


def import_path(value: object) -> str | None:
    """The `module:Class` by which another process finds `value`, if it is such a class."""
    if not isinstance(value, type) or value.__module__ == "__main__" or "." in value.__qualname__:
        return None
    return f"{value.__module__}:{value.__qualname__}"
