"""The keys that name people, which a run keeps in private/ and not in its config.yaml."""

import functools
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.stored import read_json

# Their file, relative to the run. config.yaml has this in place of their values, so that a copy of
# it cannot silently train on people who were excluded.
PRIVATE_CONFIG = "private/config.json"
# `data.added` is here because a batch's file is often named after its user.
PRIVATE_KEYS = ("exclude_users", "roster", "data.added")


def take_private_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Move the private keys that are set out of `values`, and return them."""
    taken = {}
    for key, section, name in _private_keys(values):
        if section[name]:
            taken[key], section[name] = section[name], PRIVATE_CONFIG
    return taken


def restore_private_keys(values: dict[str, Any], config_file: Path | None) -> None:
    """Put the private keys of the run whose config this is back into `values`."""
    for key, section, name in _private_keys(values):
        if section[name] != PRIVATE_CONFIG:
            continue
        if config_file is None or not (config_file.parent / PRIVATE_CONFIG).is_file():
            raise UserError(
                f"{key} is kept in the run's {PRIVATE_CONFIG}, which is not beside this config: "
                f"train from the config.yaml in the run's own folder, or set {key} yourself"
            )
        section[name] = read_json(config_file.parent / PRIVATE_CONFIG, **{key: list})[key]


def drop_private_keys(values: dict[str, Any]) -> None:
    """Give the keys that are kept in private/ their defaults."""
    for _, section, name in _private_keys(values):
        if section[name] == PRIVATE_CONFIG:
            del section[name]


def _private_keys(values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield each private key in `values`, with the section that holds it and its name there."""
    for key in PRIVATE_KEYS:
        *parents, name = key.split(".")
        try:
            section = functools.reduce(operator.getitem, parents, values)
        except (KeyError, TypeError):
            continue
        if isinstance(section, dict) and name in section:
            yield key, section, name
