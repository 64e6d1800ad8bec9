"""Reads a log of images, or images to act on, from the arrays of an NPZ file."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from trl_unlearn.core.codecs import Codecs, ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.masks import MASK, NONE_LEGAL
from trl_unlearn.core.spaces import Leaf, describe
from trl_unlearn.core.state import State
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.arrays import array_names, arrays_of_each_file
from trl_unlearn.data.pictures import Pictures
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
    MASK: (MASK, f"{MASK}s"),
    f"next_{MASK}": (f"next_{MASK}", f"next_{MASK}s"),
}
NEEDED = "obs", "action", "reward", "terminated"
# The arrays that may have several entries in a row.
READ_WHOLE = "obs", "next_obs", "action", MASK, f"next_{MASK}"


def npz_rows(
    path: TableSource, wanted: Codecs | None, pictures: Pictures, user_column: str | None
) -> Iterator[Row]:
    """Yield a row for each step, with its observations as the digits of their `pictures`."""
    first: State | None = None
    for file, found in arrays_of_each_file(path).items():
        arrays = _by_column(file, found)
        layout: State = {name: each.shape[1:] for name, each in sorted(arrays.items())}
        layout["images in"] = arrays["obs"].dtype.name
        if layout != (first := first or layout):
            raise UserError(f"{file} has {layout}, and the first file of {path} has {first}")
        yield from _rows(file, arrays, wanted, pictures, user_column)


def _rows(
    file: Path,
    arrays: dict[str, Array],
    wanted: Codecs | None,
    pictures: Pictures,
    user_column: str | None,
) -> list[Row]:
    sides = {name: arrays.pop(name) for name in ("obs", "next_obs") if name in arrays}
    if len(kinds := {f"{each.shape} in {each.dtype}" for each in sides.values()}) > 1:
        raise UserError(f"{file} has observations and next ones of {' and '.join(sorted(kinds))}")
    pictures.codec = codec = _codec(file, sides["obs"], wanted)
    for name, images in sides.items():
        _require_same_scale(f"{file}: the {name} array", images, codec.leaves[0])
        arrays[name] = pictures.numbered(encode(file, images.reshape(len(images), -1), codec, name))
    columns = dict(_columns(file, arrays))
    rows = [
        Row(f"{file}, row {at} (from 0)", dict(zip(columns, cells, strict=True)))
        for at, cells in enumerate(zip(*columns.values(), strict=True))
    ]
    if "next_obs" not in sides:
        _link(rows, user_column)
    return rows


def npz_observations(path: TableSource, codecs: Codecs) -> Iterator[tuple[Array, Array | None]]:
    """Yield each file's encoded images for an agent to act on, and any masks beside them."""
    read = {*NAMES["obs"], *(NAMES[MASK] if codecs.actions.is_discrete else ())}
    for file, found in arrays_of_each_file(path, read).items():
        arrays = _by_column(file, {name: found[name] for name in found.keys() & read}, ["obs"])
        codec = _codec(file, images := arrays["obs"], codecs)
        _require_same_scale(f"{file}: the obs array", images, codec.leaves[0])
        if codec.appends_mask and MASK not in arrays:
            raise UserError(f"the agent was trained with action masks, so {file} needs {MASK}")
        masks = _masks(file, arrays[MASK], codecs.actions.count) if MASK in arrays else None
        yield encode(file, images.reshape(len(images), -1), codec, "obs"), masks


def _masks(path: Path, masks: Array, actions: int) -> Array:
    if masks.shape[1:] != (actions,) or not np.isin(masks, (0, 1)).all():
        raise UserError(f"{path}: each row of {MASK} should have a 0 or a 1 for {actions} actions")
    if not (is_free := masks.any(1)).all():
        raise UserError(f"{path}, row {is_free.argmin()} (from 0): {NONE_LEGAL}")
    return masks.astype(bool)


def _require_same_scale(what: str, images: Array, leaf: Leaf) -> None:
    """Refuse images that the network would read 255 times too bright, or too dark."""
    if not np.isfinite([images.min(), most := images.max()]).all():
        raise UserError(f"{what} should hold finite numbers")
    if leaf.is_bytes:
        is_up_to_one = images.dtype == bool or (images.dtype.kind == "f" and most == 1)
        is_other = most > leaf.scale or (is_up_to_one and leaf.scale > 1)
    else:
        high = leaf.bounds[1].max()
        is_other = (images.dtype == np.uint8 and np.isinf(leaf.bounds).all()) or most > 2 * high > 0
    if is_other:
        own = f"go from 0 to {leaf.scale}" if leaf.is_bytes else f"are floats up to {high:g}"
        raise UserError(f"{what} has {images.dtype} up to {most:g}, and the run's images {own}")


def _by_column(
    path: Path, arrays: dict[str, Array], needed: Collection[str] = NEEDED
) -> dict[str, Array]:
    for column, names in NAMES.items():
        if len(found := [name for name in names if name in arrays]) > 1:
            raise UserError(f"{path} has both {found[0]} and {found[1]}: keep one")
        if found:
            arrays[column] = arrays.pop(found[0])
        elif column in needed:
            listed = array_names(TableSource.of(path))
            raise UserError(f"{path} needs an array {' or '.join(names)}; it has {listed}")
    if not arrays["obs"].ndim or not (steps := len(arrays["obs"])):
        raise UserError(f"{path} has no rows")
    for name, each in arrays.items():
        if not each.ndim and name in NAMES and steps > 1:
            raise UserError(f"{path} has one {name} for {steps:,} steps: give each row its own")
        if not each.ndim:  # As one person's file may have their id.
            arrays[name] = np.full(steps, each)
        elif len(each) != steps:
            raise UserError(f"{path} has {steps:,} observations, and {len(each):,} rows of {name}")
    return arrays


def _codec(path: Path, seen: Array, wanted: Codecs | None) -> ObservationCodec:
    if seen.dtype.kind not in "biuf" or not seen.size:
        raise UserError(f"{path}: the obs array should hold finite numbers")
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


def _columns(path: Path, arrays: dict[str, Array]) -> Iterator[tuple[str, list[Any]]]:
    for name, each in arrays.items():
        cells = each.reshape(len(each), -1)
        if each.dtype.kind == "S":
            try:
                cells = np.char.decode(cells, "utf-8")
            except UnicodeDecodeError as error:
                raise UserError(f"{path}: the {name} array is not text in UTF-8") from error
        if cells.shape[1] == 1:
            yield name, cells[:, 0].tolist()
        elif name in READ_WHOLE:
            yield from ((f"{name}_{at}", column.tolist()) for at, column in enumerate(cells.T))


def _link(rows: list[Row], user_column: str | None) -> None:
    """Give each row the observation and mask of the next one of its person and episode.

    One that has none is cut off there, even if another file goes on with that person.
    """
    names = [name for name in rows[0].cells if name.startswith(("obs_", f"{MASK}_"))]
    later: dict[tuple[Any, Any], Row] = {}
    for row in reversed(rows):
        key = row.cells.get(user_column or ""), row.cells.get("episode")
        row.cells.setdefault("truncated", False)
        ends = row.read("terminated", parse_flag) or row.read("truncated", parse_flag)
        following, later[key] = None if ends else later.get(key), row
        row.cells.update({f"next_{name}": following and following.cells[name] for name in names})
        if not (ends or following):
            row.cells["truncated"] = True
