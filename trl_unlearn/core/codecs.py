"""Encodes a space's observations and actions as arrays, and decodes actions again."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.masks import MASK
from trl_unlearn.core.spaces import (
    FLOAT64,
    FRAMES,
    GAPS,
    Description,
    box_bounds,
    describe,
    leaves_of,
)

MAX_ACTIONS = 10_000
MAX_FEATURES = 2**22
SHORT_VECTOR = 64
# Networks compute in float32, so a larger number counts as infinite even in a float64 row.
LARGEST_ENTRY = float(np.finfo(np.float32).max)
# The fewest values that float32 must have between an action's bounds, or else float64 holds it.
LEAST_LEVELS = 2**12
CONTINUOUS = (
    "the action space is continuous (a Box), and these agents need discrete actions; train "
    "the config `sac`, or make them discrete with gymnasium.wrappers.DiscretizeAction"
)


class ObservationCodec:
    """Packs an observation into one row. Pixels stay bytes and categories stay indices.

    Rows are uint8 if every part is bytes, float64 if the description says so, and else float32.
    `mask` is the place in a row of any action mask. If the codec `appends_mask`, that follows the
    observation's `size` entries in a row of `width`, and no network or distance reads it.
    """

    def __init__(self, description: Description) -> None:
        self.description = description
        self.leaves, self.has_gaps = list(leaves_of(description)), bool(description.get(GAPS))
        self.size = sum(leaf.size for leaf in self.leaves)
        self.feature_count = sum(leaf.feature_count for leaf in self.leaves)
        floats = np.float64 if description.get(FLOAT64) else np.float32
        self.dtype = np.dtype(np.uint8 if all(leaf.is_bytes for leaf in self.leaves) else floats)
        is_vector = description["type"] == "Box" and not description["bytes"]
        is_short = is_vector and self.size <= SHORT_VECTOR and len(description["shape"]) == 1
        stated = description.get(MASK, {})
        self.mask_size: int = stated.get("size", 0)
        start = stated.get("start", self.size)
        self.mask = slice(start, start + self.mask_size) if stated else None
        self.appends_mask = bool(stated) and "start" not in stated
        self.width = self.size + self.mask_size * self.appends_mask
        self._short = (self.size,) if is_short and not self.appends_mask else None
        if not 0 < self.feature_count <= MAX_FEATURES:
            raise UserError(
                f"an observation has {self.feature_count:,} features; "
                f"from 1 to {MAX_FEATURES:,} are supported"
            )

    def with_mask(self, stated: Description | None) -> "ObservationCodec":
        """Return it with no mask, or one of a `size` that is appended unless it has a `start`.

        `{}` records that the run looked for a mask and found none, and None that it did not look.
        """
        plain = {key: value for key, value in self.description.items() if key != MASK}
        return ObservationCodec(plain | ({} if stated is None else {MASK: stated}))

    def with_dtype(self, dtype: DTypeLike) -> "ObservationCodec":
        """Return it with float64 rows if that is `dtype`, and with the usual ones otherwise."""
        plain = {key: value for key, value in self.description.items() if key != FLOAT64}
        return ObservationCodec(plain | ({FLOAT64: True} if np.dtype(dtype) == np.float64 else {}))

    @property
    def has_frames(self) -> bool:
        return FRAMES in self.description

    def with_frames(self, wanted: bool = True) -> "ObservationCodec":
        """Return it with any images taken as frames, if that is `wanted`."""
        plain = {key: value for key, value in self.description.items() if key != FRAMES}
        has_images = any(leaf.image_axes for leaf in self.leaves)
        return ObservationCodec(plain | ({FRAMES: True} if wanted and has_images else {}))

    def mask_inside(self) -> Description | None:
        """Return the `size` and `start` of a part of the observation named "action_mask"."""
        starts = itertools.accumulate((leaf.size for leaf in self.leaves), initial=0)
        found = [
            {"size": leaf.size, "start": start}
            for leaf, start in zip(self.leaves, starts, strict=False)
            if MASK in leaf.path
        ]
        if len(found) > 1:
            raise UserError("the observation's action mask must be one array, not several")
        return found[0] if found else None

    @cached_property
    def is_category(self) -> Array:
        """Whether each entry of a row is a category."""
        return np.concatenate([np.full(leaf.size, leaf.counts is not None) for leaf in self.leaves])

    @property
    def bounds(self) -> Array:
        """The low and the high of each entry of a row, `[2, size]`."""
        return np.concatenate([leaf.bounds for leaf in self.leaves], 1)

    @property
    def is_numeric(self) -> bool:
        return all(leaf.counts is None and leaf.image_axes is None for leaf in self.leaves)

    def state_numbers(self, rows: Array) -> Array:
        """Return the index of each row among all combinations. Every entry must be a category."""
        sizes = [size for leaf in self.leaves if leaf.counts is not None for size in leaf.counts]
        entries = np.moveaxis(rows[..., : self.size], -1, 0).astype(int)
        return np.asarray(np.ravel_multi_index(tuple(entries), sizes))

    def encode(self, observation: Any) -> Array:
        """Return the observation as a row. It is a copy: an environment may overwrite its own.

        A codec that appends a mask takes a `MaskedObservation`.
        """
        # What most tasks give, checked in a fifth of the time.
        is_plain = type(observation) is np.ndarray and observation.dtype == self.dtype
        if (
            is_plain
            and observation.shape == self._short
            and math.hypot(*observation.tolist()) <= LARGEST_ENTRY
        ):
            return np.array(observation)
        observation, *appended = observation if self.appends_mask else (observation,)
        try:
            parts = [leaf.read(observation) for leaf in self.leaves] + appended
            row: Array = np.concatenate(parts, dtype=self.dtype, casting="unsafe")
        except (LookupError, TypeError, ValueError) as error:
            cause = f"it has no key {error}" if isinstance(error, KeyError) else error
            raise UserError(f"the observation does not fit the space: {cause}") from error
        if not _is_finite(row):
            raise UserError("the observation is not finite")
        return row

    def encode_all(self, observations: Sequence[Any]) -> Array:
        """Encode several observations, in one pass if each is a single array."""
        leaf, count = self.leaves[0], len(observations)
        with suppress(TypeError, ValueError):  # `encode` then says what is wrong.
            if not leaf.path:
                rows = leaf.check(np.asarray(observations).reshape(count, self.size))
                if _is_finite(rows := rows.astype(self.dtype)):
                    return rows
        return np.stack([self.encode(each) for each in observations])


def _is_finite(rows: Array) -> bool:
    if rows.dtype == np.float64:
        return bool((np.abs(rows) <= LARGEST_ENTRY).all())
    return bool(rows.dtype == np.uint8 or np.isfinite(rows).all())


class DiscreteCodec:
    """Encodes an action as an index from 0. A space of several parts has one per combination."""

    is_discrete, dtype = True, np.dtype(np.int64)
    shape: tuple[int, ...] = ()

    def __init__(self, description: Description) -> None:
        self.description = description
        self._counts = list(_action_counts(description))
        self.count = math.prod(self._counts)
        if self.count > MAX_ACTIONS:
            raise UserError(f"the action space has more than the {MAX_ACTIONS:,} actions supported")
        self._choices = list(itertools.product(*map(range, self._counts)))
        self._leaves = list(leaves_of(description))

    @property
    def lowest(self) -> int:
        """The first action's number in a data file: a Discrete space's start, or else 0."""
        return int(self.description["start"]) if self.description["type"] == "Discrete" else 0

    def require_mask_size(self, size: int) -> None:
        """Refuse a mask that is not plainly one entry for each action."""
        if len(self._counts) > 1 and size == sum(self._counts):
            raise UserError(
                "an action mask with an entry for each choice of each part is not supported: "
                "make the action space Discrete, with an entry for each combination"
            )
        if size != self.count:
            raise UserError(
                f"the action mask has {size} entries, and there are {self.count} actions"
            )

    def encode(self, action: Any) -> int:
        """Return the action's index, or raise a ValueError if it is not in the space."""
        try:
            if self.description["type"] == "Discrete" and type(action) is int:
                return range(self.lowest, self.lowest + self.count).index(action)
            choices = np.concatenate([leaf.read(action) for leaf in self._leaves])
            return int(np.ravel_multi_index(choices.astype(int), self._counts))
        except (LookupError, RuntimeError, TypeError) as error:
            raise ValueError(error) from error

    checked = encode

    def decode(self, index: int) -> Any:
        if self.description["type"] == "Discrete":
            return self.description["start"] + self._choices[index][0]
        return _build_action(self.description, iter(self._choices[index]))

    def sample(self, rng: np.random.Generator) -> int:
        return int(rng.integers(self.count))


class BoxCodec:
    """Encodes a continuous action as a flat vector, in the environment's own units.

    That is float32, unless the space is float64 and its bounds are too close together for that.
    It has no `count` or `lowest`. Asking for one raises the error by which a discrete method
    refuses the space, and which names the space's `owner`.
    """

    is_discrete = False

    def __init__(self, description: Description, owner: str = "") -> None:
        self.description, self._owner = description, owner
        self.low, self.high = box_bounds(description)
        self.shape: tuple[int, ...] = self.low.shape
        with np.errstate(over="ignore", invalid="ignore"):
            widths, steps = self.high - self.low, self._steps(np.float32)
            is_coarse = ((widths > 0) & (widths / LEAST_LEVELS < steps)).any()
        is_wide = is_coarse and np.dtype(description["dtype"]).itemsize > 4
        self.dtype: np.dtype[Any] = np.dtype(np.float64 if is_wide else np.float32)

    def _steps(self, dtype: DTypeLike) -> Array:
        """Return the gap between two numbers of `dtype`, at each entry's larger bound."""
        steps: Array = np.spacing(np.maximum(abs(self.low), abs(self.high)).astype(dtype))
        return steps

    def are_within(self, actions: Array) -> Array:
        """Return whether each of `[n, size]` actions is inside the bounds, but for rounding."""
        with np.errstate(over="ignore", invalid="ignore"):
            slack = 2 * np.nan_to_num(self._steps(actions.dtype))
        return np.asarray(((actions >= self.low - slack) & (actions <= self.high + slack)).all(1))

    @property
    def count(self) -> int:
        raise UserError(f"{self._owner}: {CONTINUOUS}" if self._owner else CONTINUOUS)

    lowest = count

    def encode(self, action: Any) -> Array:
        """Return the action as a vector, or raise a ValueError if it has another size."""
        return np.array(action, self.dtype).reshape(self.shape)

    def checked(self, action: Any) -> Array:
        """Encode an action from outside, or raise a ValueError that says why it is not one.

        It may also be flat or, if it has one entry, a plain number.
        """
        try:
            given = np.asarray(action)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError("it is not an array of numbers") from error
        if given.dtype.kind not in "fiu":
            raise ValueError("it is not an array of numbers")
        shape = tuple(self.description["shape"])
        if given.shape not in (shape, self.shape) and not given.size == len(self.low) == 1:
            raise ValueError(f"its shape is {given.shape}, not {shape}")
        # Both sides are rounded alike, so that a bound itself is always within the bounds.
        with np.errstate(over="ignore"):
            vector, low, high = map(self.encode, (given, self.low, self.high))
        if not np.isfinite(vector).all():
            raise ValueError("it is not finite")
        if len(outside := np.flatnonzero((vector < low) | (vector > high))):
            at = outside[0]
            raise ValueError(
                f"entry {at} is {vector[at]!s}, and its bounds are {low[at]!s} and {high[at]!s}"
            )
        return vector

    def decode(self, vector: Any) -> Array:
        """Return the action with the space's shape and dtype, clipped to its bounds."""
        # As `clip`, in a third of the time.
        within: Array = np.minimum(np.maximum(np.asarray(vector, self.dtype), self.low), self.high)
        return within.astype(self.description["dtype"]).reshape(self.description["shape"])

    def sample(self, rng: np.random.Generator) -> Array:
        """Draw a uniform action. An entry without both bounds is normal, and then clipped."""
        is_bounded = np.isfinite(self.low) & np.isfinite(self.high)
        uniform = rng.uniform(*np.where(is_bounded, [self.low, self.high], 0))
        normal = rng.standard_normal(self.shape).clip(self.low, self.high)
        return self.encode(np.where(is_bounded, uniform, normal))


# Each has the `shape` and `dtype` of an encoded action. `decode` also takes its `tolist()`.
ActionCodec = DiscreteCodec | BoxCodec


def _action_counts(space: Description) -> Iterator[int]:
    if space["type"] == "Box" and "float" in space["dtype"]:
        raise UserError(
            "the action space has a Box inside a Dict or Tuple, which no agent takes; wrap the "
            "environment so that its actions are one Box of floats, for `sac`, or all discrete"
        )
    if space["type"] == "Box":
        raise UserError(
            f"the action space has a Box of {space['dtype']} values, which no agent takes; make "
            "it Discrete or MultiDiscrete or, for `sac`, a Box of floats"
        )
    if "parts" in space:
        for _, part in space["parts"]:
            yield from _action_counts(part)
    elif space["type"] == "MultiBinary":
        yield from [2] * math.prod(space["shape"])
    else:
        yield from np.ravel(space["n"]).tolist()


def _build_action(space: Description, choices: Iterator[int]) -> Any:
    match space["type"]:
        case "Discrete":
            return space["start"] + next(choices)
        case "MultiDiscrete":
            start = np.array(space["start"], space["dtype"])
            return start + np.fromiter(choices, start.dtype, start.size).reshape(start.shape)
        case "MultiBinary":
            return np.fromiter(choices, np.int8, math.prod(space["shape"])).reshape(space["shape"])
    parts = {key: _build_action(part, choices) for key, part in space["parts"]}
    return parts if space["type"] == "Dict" else tuple(parts.values())


@dataclass(frozen=True)
class Codecs:
    """The codecs of one environment's observations and actions."""

    observations: ObservationCodec
    actions: ActionCodec

    @classmethod
    def from_spaces(
        cls, observations: spaces.Space[Any], actions: spaces.Space[Any], owner: str = ""
    ) -> "Codecs":
        """Build them for a new run. Its rows are float64 if float32 would round an observation."""
        described = {"observations": describe(observations), "actions": describe(actions)}
        codecs = cls.from_description(described, owner).with_frames()
        is_wide = any(leaf.needs_float64 for leaf in codecs.observations.leaves)
        return codecs.with_dtype(np.float64) if is_wide else codecs

    @classmethod
    def from_description(cls, description: Description, owner: str = "") -> "Codecs":
        """Build them from `description`. Messages call the environment `owner`."""
        space = description["actions"]
        is_continuous = space["type"] == "Box" and "float" in space["dtype"]
        actions = BoxCodec(space, owner) if is_continuous else DiscreteCodec(space)
        return cls(ObservationCodec(description["observations"]), actions)

    def with_mask(self, stated: Description | None) -> "Codecs":
        return Codecs(self.observations.with_mask(stated), self.actions)

    def with_dtype(self, dtype: DTypeLike) -> "Codecs":
        return Codecs(self.observations.with_dtype(dtype), self.actions)

    def with_frames(self, wanted: bool = True) -> "Codecs":
        return Codecs(self.observations.with_frames(wanted), self.actions)

    def like(self, other: "Codecs") -> "Codecs":
        """Return them with rows like those of `other`: in dtype, frames and action mask."""
        theirs = other.observations
        alike = self.with_dtype(theirs.dtype).with_frames(theirs.has_frames)
        return alike.with_mask(theirs.description.get(MASK))

    @property
    def description(self) -> Description:
        return {"observations": self.observations.description, "actions": self.actions.description}
