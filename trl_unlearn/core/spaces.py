"""Describes Gymnasium spaces as JSON, and finds the arrays inside a described space."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array

Description = dict[str, Any]

MIN_IMAGE_SIDE = 5
# The key, in a description of observations, that says that their rows are float64.
FLOAT64 = "float64_rows"
# The key that says that a row may hold NaN, for a log's missing cell.
GAPS = "gaps"
# The key that says that replay keeps each frame of an image once, and that a correction reads it
# through the CNN. A stored run without it goes on as it began.
FRAMES = "frames"
# Float32 holds every whole number up to this one.
EXACT_IN_FLOAT32 = 2**24


def describe(space: spaces.Space[Any]) -> Description:
    """Return all that an agent needs to know of a space, as JSON values."""
    match space:
        case spaces.Box():
            pixels = space.dtype == np.uint8 and len(space.shape) > 1
            scale = max(int(space.high.max()), 1) if pixels else 1
            is_bytes = space.dtype in (np.uint8, np.bool_)
            return {
                "type": "Box",
                "shape": list(space.shape),
                "bytes": is_bytes,
                "scale": scale,
                "dtype": str(space.dtype),
                "low": _pack_bound(space.low),
                "high": _pack_bound(space.high),
            }
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            return {
                "type": "MultiDiscrete",
                "n": space.nvec.tolist(),
                "start": space.start.tolist(),
                "dtype": str(space.dtype),
            }
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "shape": list(space.shape), "bytes": True, "scale": 1}
        case spaces.Tuple():
            parts = enumerate(space.spaces)
            return {"type": "Tuple", "parts": [[key, describe(part)] for key, part in parts]}
        case spaces.Dict():
            named = sorted(space.spaces.items(), key=lambda item: str(item[0]))
            plain = [[np.asarray(key).item(), describe(part)] for key, part in named]
            return {"type": "Dict", "parts": plain}
    raise UserError(
        f"{type(space).__name__} spaces are not supported: use Box, Discrete, MultiDiscrete, "
        "MultiBinary, or a Tuple or Dict of these"
    )


def _pack_bound(bound: Array) -> Any:
    """Return the smallest nested list that broadcasts to `bound`, with None for an infinity."""
    for axis in range(bound.ndim):
        if bound.size and (bound == (first := bound.take([0], axis))).all():
            bound = first
    numbers = bound.astype(float).reshape(() if bound.size == 1 else bound.shape)
    return np.where(np.isinf(numbers), np.array(None), numbers).tolist()


def box_bounds(box: Description) -> Array:
    """Return `[2, size]`. Where a description has no bound, as a log's has none, it is infinite."""
    sides = [
        np.nan_to_num(np.array(box.get(name), float), nan=infinity)
        for name, infinity in (("low", -np.inf), ("high", np.inf))
    ]
    return np.stack([np.broadcast_to(side, box["shape"]).ravel() for side in sides])


def layout(description: Any) -> Any:
    """Return a description without its bounds and dtypes, for comparing it with another.

    A source's may differ from its target's, and older runs did not store them.
    """
    if isinstance(description, list):
        return [layout(each) for each in description]
    if not isinstance(description, dict):
        return description
    ignored: tuple[str, ...] = ("low", "high", "dtype") if description.get("type") == "Box" else ()
    ignored = (*ignored, FLOAT64, GAPS, FRAMES)
    return {key: layout(part) for key, part in description.items() if key not in ignored}


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array inside an observation: numbers, or categories if it has `counts`."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    is_bytes: bool
    scale: int = 1
    counts: Array | None = None
    start: Array | None = None
    box: Description | None = None

    @property
    def bounds(self) -> Array:
        """Each entry's low and high, `[2, size]`. Categories get half a step on either side."""
        if self.box is not None:
            return box_bounds(self.box)
        counts = np.full(self.size, 2) if self.counts is None else self.counts
        return np.stack([np.full(self.size, -0.5), counts - 0.5])

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would round some value of the space, such as a timestamp."""
        if self.box is None or "dtype" not in self.box:
            return False
        dtype = np.dtype(self.box["dtype"])
        if dtype.kind == "f":
            return dtype.itemsize > 4
        return bool(dtype.itemsize >= 4 and (np.abs(self.bounds) > EXACT_IN_FLOAT32).any())

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def feature_count(self) -> int:
        return self.size if self.counts is None else int(self.counts.sum())

    @cached_property
    def image_axes(self) -> tuple[int, ...] | None:
        """The order of axes that ends in height and width, if this is an image."""
        axes: tuple[int, ...]
        match self.shape:
            case (_, _) if self.is_bytes:
                axes = (0, 1)
            case (first, middle, last):
                channels_last = first == middle or (middle != last and last < first)
                axes = (2, 0, 1) if channels_last else (0, 1, 2)
            case (_, _, _, _) if self.is_bytes:
                axes = (0, 3, 1, 2)
            case _:
                return None
        large_enough = min(self.shape[axis] for axis in axes[-2:]) >= MIN_IMAGE_SIDE
        return axes if large_enough and self.counts is None else None

    @cached_property
    def feature_shape(self) -> tuple[int, ...]:
        """`(channels, height, width)` for an image, and `(features,)` for anything else."""
        if self.image_axes is None:
            return (self.feature_count,)
        *channels, height, width = (self.shape[axis] for axis in self.image_axes)
        return (math.prod(channels), height, width)

    def read(self, observation: Any) -> Array:
        for key in self.path:
            observation = observation[key]
        values = np.asarray(observation)
        if values.shape != self.shape and not values.size == self.size == 1:
            raise ValueError(f"its shape is {values.shape}, not {self.shape}")
        return self.check(values.reshape(-1))

    def check(self, values: Array) -> Array:
        """Validate flat values, or rows of them, and number their categories from 0."""
        if self.counts is not None:
            given, values = values, values - self.start
            if not _whole_and_below(values, self.counts):
                wrong = given[~((values >= 0) & (values < self.counts) & (values % 1 == 0))]
                raise ValueError(f"{wrong[0]:g} is not one of its categories")
        elif self.is_bytes and values.dtype.char not in "B?" and not _whole_and_below(values, 256):
            raise ValueError("it should hold whole numbers from 0 to 255")
        return values


def _whole_and_below(values: Array, limit: Array | int) -> bool:
    whole = values.dtype.kind in "biu" or not (values % 1).any()
    return whole and np.count_nonzero((values >= 0) & (values < limit)) == values.size


def leaves_of(space: Description, path: tuple[str | int, ...] = ()) -> Iterator[Leaf]:
    if "parts" in space:
        for key, part in space["parts"]:
            yield from leaves_of(part, (*path, key))
    elif "n" in space:
        counts, start = np.ravel(space["n"]), np.ravel(space["start"])
        yield Leaf(path, np.shape(space["n"]), bool(counts.max() <= 256), 1, counts, start)
    else:
        box = space if space["type"] == "Box" else None
        yield Leaf(path, tuple(space["shape"]), space["bytes"], space["scale"], box=box)
