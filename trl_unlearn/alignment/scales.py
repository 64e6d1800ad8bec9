"""Takes the units out of steps, by what is usual in the source's own."""

from typing import NamedTuple

import numpy as np

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.records import Steps

# In standard deviations. A placeholder, or a state that the source never nears, reads as this.
REACH = 6.0
# Whole numbers with more values than this are a measurement, such as an encoder's ticks.
MOST_LEVELS = 32
# A fit's time grows with the cube of these. The features count a category's and an action's values.
MOST_ENTRIES, MOST_FEATURES = 128, 640
TOO_WIDE = (
    f"alignment takes no images, and up to {MOST_ENTRIES} numbers in an observation, or "
    f"{MOST_FEATURES} with each category and action spelt out"
)


def can_align(codecs: Codecs) -> bool:
    codec, actions = codecs.observations, codecs.actions
    width = actions.count if actions.is_discrete else actions.shape[0]
    is_narrow = codec.size <= MOST_ENTRIES and codec.feature_count + width <= MOST_FEATURES
    return is_narrow and not codec.has_frames


class Standard(NamedTuple):
    """A mean and a factor for each column. The factor of a constant column is 0."""

    mean: Array
    factor: Array

    @classmethod
    def of(cls, columns: Array) -> "Standard":
        filled = np.ma.masked_invalid(columns.astype(float))
        mean, spread = filled.mean(0).filled(0), filled.std(0).filled(0)
        varies = spread > 1e-9 * np.abs(mean)
        return cls(mean, varies / np.where(varies, spread, 1))

    def __call__(self, columns: Array) -> Array:
        scores = (columns - self.mean) * self.factor
        return np.where(scores == scores, np.minimum(np.maximum(scores, -REACH), REACH), 0)


class Encoding:
    """Spells out observations and actions as numbers, with categories one-hot."""

    def __init__(self, codecs: Codecs) -> None:
        codec = codecs.observations
        self.size, self._actions = codec.size, codecs.actions
        self.is_number = ~codec.is_category
        if codec.mask is not None:
            self.is_number[codec.mask] = False
        counts = [each for leaf in codec.leaves if leaf.counts is not None for each in leaf.counts]
        self._places = np.repeat(np.flatnonzero(codec.is_category), counts)
        self._values = np.concatenate([np.arange(count) for count in [0, *counts]])
        self._numbers = np.flatnonzero(self.is_number)

    def states(self, observations: Array) -> Array:
        numbers = observations[:, self._numbers]
        if not len(self._places):
            return numbers
        return np.hstack([numbers, observations[:, self._places] == self._values])

    def actions(self, actions: Array) -> Array:
        if not self._actions.is_discrete:
            return actions
        return np.asarray(actions[:, None] == np.arange(self._actions.count), float)

    def changes(self, steps: Steps) -> Array:
        """Return what each step did to each entry of the observation."""
        before, after = steps.observation[:, : self.size], steps.next_observation[:, : self.size]
        return np.subtract(after, before, dtype=float)


def _is_measured(column: Array) -> bool:
    is_counted = column.dtype != np.uint8 and len(np.unique(column)) > MOST_LEVELS
    return is_counted or bool((column % 1).any())


class Scales(NamedTuple):
    """What is usual in a source's steps.

    `units` has the mean size of a step's change in each entry, and last that of a reward. An entry
    `is_movable` unless it is a category, a mask, or one of a few whole numbers, as a flag is.
    """

    states: Standard
    actions: Standard
    changes: Standard
    units: Array
    is_movable: Array
    mean_reward: Array
    ever_ends: Array

    @classmethod
    def of(cls, encoding: Encoding, source: Steps) -> "Scales":
        changes, seen = encoding.changes(source), source.next_observation[:, : encoding.size]
        sizes = np.abs(np.nan_to_num(np.column_stack([changes, source.reward]))).mean(0)
        spreads = np.append(np.nan_to_num(seen).std(0, dtype=float), 0)
        return cls(
            Standard.of(encoding.states(source.observation)),
            Standard.of(encoding.actions(source.action)),
            Standard.of(changes * encoding.is_number),
            np.where(sizes > 0, sizes, np.where(spreads > 0, spreads, 1)),
            encoding.is_number & [*map(_is_measured, np.nan_to_num(seen).T)],
            np.array(source.reward.mean(dtype=float)),
            np.array((source.discount == 0).any()),
        )
