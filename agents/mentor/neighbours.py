"""An exact search for a near point, in a set that grows."""

import math

import numpy as np
from scipy.spatial import KDTree

from trl_unlearn.core.interfaces import Array

# The tree's bound is strict and it rounds in its own way, yet a point at the radius is within it.
ROUNDING = 1e-9
# A radius of 0 holds the point itself and, in any units, no other. This squares to more than 0.
LEAST_REACH = 1e-150
# New points are compared one by one until there are this many, or twice the tree's square root.
LEAST_RECENT = 256


def reach_of(radius: float) -> float:
    """Return the strict bound on the distances that count as within `radius`."""
    return radius * (1 + ROUNDING) + LEAST_REACH


class Neighbours:
    """A k-d tree of the older points, and a short list of the newer ones."""

    def __init__(self, points: Array) -> None:
        self._build(points)

    def _build(self, points: Array) -> None:
        self._tree = KDTree(points) if len(points) >= LEAST_RECENT else None
        room = max(LEAST_RECENT, 2 * math.isqrt(len(points)))
        self._recent, self._count = np.empty((room, points.shape[1])), 0
        if self._tree is None:
            self._recent[: len(points)], self._count = points, len(points)

    @property
    def points(self) -> Array:
        recent = self._recent[: self._count]
        return np.vstack([self._tree.data, recent]) if self._tree else recent

    def add(self, point: Array) -> None:
        self._recent[self._count] = point
        self._count += 1
        if self._count == len(self._recent):
            self._build(self.points)

    def has_within(self, point: Array, radius: float) -> bool:
        reach = reach_of(radius)
        if self._tree and self._tree.query(point, distance_upper_bound=reach)[0] < reach:
            return True
        gaps = self._recent[: self._count] - point
        return bool(self._count and np.einsum("pd,pd->p", gaps, gaps).min() < reach**2)
