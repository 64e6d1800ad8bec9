"""An exact search for near points, in a set that grows."""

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

    def within(self, point: Array, radius: float) -> Array:
        """Return the index in `points` of each that is within `radius`, in rising order."""
        reach, points, indices = (
            reach_of(radius),
            self._recent[: self._count],
            np.arange(self._count),
        )
        if self._tree:
            # The tree only proposes, so the result does not depend on when it was last built.
            found = self._tree.query_ball_point(point, reach_of(reach), return_sorted=True)
            points = np.vstack([self._tree.data[found], points])
            indices = np.concatenate([np.array(found, int), self._tree.n + indices])
        near: Array = indices[np.square(points - point).sum(1) < reach**2]
        return near
