"""Reads a log of images from the arrays of an NPZ file."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from trl_unlearn.core.codecs import Codecs, ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.spaces import describe
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.arrays import read_arrays
from trl_unlearn.data.pictures import DIGITS, Pictures
from trl_unlearn.data.steps import encode, parse_flag
from trl_unlearn.data.tables import Row

# The names that an array may have, by the column that it becomes.
NAMES = {
    "obs": ("obs", "observation", "observations"),
    "next_obs": ("next_obs", "next_observation", "next_observations"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "terminated": ("terminated", "terminations", "terminal", "terminals", "done", "dones"),
    "truncated": ("truncated", "truncations", "timeout", "timeouts"),
}
NEEDED = "obs", "action", "reward", "terminated"


def npz_rows(
    path: TableSource, wanted: Codecs | None, pictures: Pictures, user_column: str | None
) -> Iterator[Row]:
    """Yield a row for each step, with its observations as the digits of their `pictures`."""
    arrays = _by_column(path, read_arrays(path))
    seen, reached = arrays.pop("obs"), arrays.pop("next_obs", None)
    pictures.codec = codec = _codec(path, seen, wanted)
    if reached is not None and reached.shape != seen.shape:
        raise UserError(
            f"{path} has observations of {seen.shape}, and next ones of {reached.shape}"
        )

    def numbered(images: Array, name: str) -> list[list[Any]]:
        if images.dtype.kind not in "biuf" or not np.isfinite([images.min(), images.max()]).all():
            raise UserError(f"{path}: the {name} array should hold finite numbers")
        digits = pictures.numbered(encode(path, images.reshape(len(images), -1), codec, name))
        return [*digits.tolist()]

    columns = dict(_columns(arrays))
    rows = [
        Row(f"{path}, row {at} (from 0)", dict(zip(columns, cells, strict=True)))
        for at, cells in enumerate(zip(*columns.values(), strict=True))
    ]
    now = numbered(seen, "obs")
    then = _following(rows, now, user_column) if reached is None else numbered(reached, "next_obs")
    names = [f"{prefix}_{at}" for prefix in ("obs", "next_obs") for at in range(DIGITS)]
    for row, before, after in zip(rows, now, then, strict=True):
        yield Row(row.where, row.cells | dict(zip(names, before + after, strict=True)))


def _by_column(path: TableSource, arrays: dict[str, Array]) -> dict[str, Array]:
    for column, names in NAMES.items():
        if len(found := [name for name in names if name in arrays]) > 1:
            raise UserError(f"{path} has both {found[0]} and {found[1]}: keep one")
        if found:
            arrays[column] = arrays.pop(found[0])
        elif column in NEEDED:
            raise UserError(f"{path} needs an array {' or '.join(names)}; it has {[*arrays]}")
    if not arrays["obs"].ndim or not (steps := len(arrays["obs"])):
        raise UserError(f"{path} has no rows")
    for name, each in arrays.items():
        if not each.ndim:  # As one person's file may have their id.
            arrays[name] = np.full(steps, each)
        elif len(each) != steps:
            raise UserError(f"{path} has {steps:,} observations, and {len(each):,} rows of {name}")
    return arrays


def _codec(path: TableSource, seen: Array, wanted: Codecs | None) -> ObservationCodec:
    shape = seen.shape[1:]
    if wanted:
        codec = wanted.observations
        if [leaf.shape for leaf in codec.leaves] != [shape]:
            own = " and ".join(str(leaf.shape) for leaf in codec.leaves)
            raise UserError(f"{path} has observations of {shape}, and the run's are {own}")
    else:  # The bounds follow the type alone: the values are people's own.
        low, high = {"bool": (0, 1), "uint8": (0, 255)}.get(seen.dtype.name, (-np.inf, np.inf))
        space = spaces.Box(low, high, shape, np.float32 if low else seen.dtype.type)
        codec = ObservationCodec(describe(space)).with_frames()
    if not codec.leaves[0].image_axes:
        raise UserError(
            f"{path} has observations of {shape} in {seen.dtype}, which are no images: save a log "
            "of numbers as a table, or images as uint8 with sides of 5 or more"
        )
    return codec


def _columns(arrays: dict[str, Array]) -> Iterator[tuple[str, list[Any]]]:
    for name, each in arrays.items():
        each = each.astype(str) if each.dtype.kind == "S" else each
        if each[0].size == 1:
            yield name, each.ravel().tolist()
        elif each.ndim == 2:
            yield from ((f"{name}_{at}", column.tolist()) for at, column in enumerate(each.T))


def _following(rows: list[Row], seen: list[list[Any]], user_column: str | None) -> list[list[Any]]:
    """Return the observation in the next row of each one's person and episode, or else blanks."""
    blank, later, found = [None] * DIGITS, dict[tuple[Any, Any], list[Any]](), []
    for row, own in zip(reversed(rows), reversed(seen), strict=True):
        key = row.cells.get(user_column or ""), row.cells.get("episode")
        flags = (name for name in ("terminated", "truncated") if name in row.cells)
        ends = any(row.read(name, parse_flag) for name in flags)
        found.append(blank if ends else later.get(key, blank))
        later[key] = own
    return found[::-1]
