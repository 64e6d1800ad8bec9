"""Exponential weights (Hedge) over a class of slab classifiers, without enumerating them.

Each direction is cut into bins. A slab is the bins from `low` up to but not `high`, and assigns its
points to one action. Its mistake count is a constant plus a difference of running sums at `high`
and `low`. So its weight factorises, and a sum over slabs is a product of sums.
"""

import math
from typing import NamedTuple

import numpy as np

from trl_unlearn.core.interfaces import Array

# At this rate, one extra mistake makes a weight vanish in rounding, for any cover that fits memory.
HALVING_RATE = 80.0


class Cover(NamedTuple):
    """Binned directions. `row @ directions + offsets` locates a row in each one's `cuts` bins."""

    directions: Array
    offsets: Array
    cuts: Array

    @classmethod
    def of_box(cls, low: Array, high: Array, cuts: int, slanted: Array) -> "Cover":
        """Cover a box along its axes and the `slanted` directions, given in the unit cube."""
        in_cube = np.hstack([np.eye(len(low)), slanted])
        in_cube *= cuts / np.abs(in_cube).sum(0)
        directions = in_cube / (high - low)[:, None]
        return cls(directions, -low @ directions - in_cube.clip(max=0).sum(0), np.array(cuts))

    @property
    def size(self) -> int:
        return len(self.offsets) * math.comb(int(self.cuts) + 2, 2)

    def parts(self, rows: Array) -> Array:
        places = rows @ self.directions + self.offsets
        parts: Array = np.minimum(np.maximum(places, 0), self.cuts - 1).astype(int)
        return parts


def learning_rate(hypotheses: int, labels: float) -> float:
    """Return the learning rate of the standard regret bound for exponential weights."""
    return math.sqrt(8 * math.log(hypotheses) / max(labels, 1))


def claims(counts: Array, rate: float) -> Array:
    """Return, for each action against the rest, the weight share of the slabs that hold each bin.

    `counts` has the number of labels in each bin. Both are `[actions, directions, bins]`.
    """
    against = np.zeros((*counts.shape[:2], counts.shape[2] + 1))
    np.cumsum(rate * (counts.sum(0) - 2 * counts), -1, out=against[..., 1:])
    lows = np.logaddexp.accumulate(against, -1)
    highs = np.logaddexp.accumulate(-against[..., ::-1], -1)[..., ::-1]
    total = np.logaddexp.reduce((lows - against).reshape(len(counts), -1), -1)
    shares: Array = np.exp(lows[..., :-1] + highs[..., 1:] - total[:, None, None])
    return shares
