"""Matches a state and an action to the logged rows that stand in for what would follow."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.interpolation import distinct_rows, interpolating_weights

QUERIES_PER_PASS = 8192
# A neighbour may be this share further away than the true one, which makes the search far quicker.
SLACK = 0.5


class Matches(NamedTuple):
    """Each query's `kind`, and for each kind its `weights` on the cells and their `distance`.

    Where no row has the action, there are no weights and the distance is infinite.
    """

    kind: Array
    weights: sparse.csr_array
    distance: Array


class Matcher:
    """Interpolates among the `neighbours` nearest cells of one group. Equal rows are one cell.

    `points` has each row's coordinates, and a group is a discrete action, or a half of the people.
    """

    def __init__(self, points: Array, groups: Array, neighbours: int) -> None:
        firsts, self.cell = distinct_rows(np.column_stack([points, groups]))
        self.counts, self._neighbours = np.bincount(self.cell), neighbours
        self._points, self._groups = points[firsts], groups[firsts]
        self._tree = functools.cache(self._make_tree)

    def _make_tree(self, group: int) -> tuple[Array, KDTree]:
        cells = np.flatnonzero(self._groups == group)
        return cells, KDTree(self._points[cells], balanced_tree=False)

    def mean_by_cell(self, values: Array) -> Array:
        return np.asarray(np.bincount(self.cell, values) / self.counts)

    def match(self, points: Array, groups: Array) -> Matches:
        firsts, kind = distinct_rows(np.column_stack([points, groups]))
        passes = np.split(firsts, range(QUERIES_PER_PASS, len(firsts), QUERIES_PER_PASS))
        found = (self._interpolate(points[some], groups[some]) for some in passes)
        cells, weights, distance = map(np.concatenate, zip(*found, strict=True))
        starts, size = (
            np.arange(len(firsts) + 1) * self._neighbours,
            (len(firsts), len(self.counts)),
        )
        matrix = sparse.csr_array((weights.ravel(), cells.ravel(), starts), size)
        matrix.eliminate_zeros()
        return Matches(kind, matrix, distance)

    def draw_rows(
        self, points: Array, groups: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return a row that is drawn from each point's matches, and the matches' distance."""
        cells, weights, distance = self._interpolate(points, groups)
        drawn = (weights.cumsum(1)[:, :-1] <= rng.random((len(points), 1))).sum(1)
        cell, (rows, starts) = cells[np.arange(len(points)), drawn], self._rows_by_cell
        return rows[starts[cell] + rng.integers(self.counts[cell])], distance

    @functools.cached_property
    def _rows_by_cell(self) -> tuple[Array, Array]:
        return np.argsort(self.cell, kind="stable"), self.counts.cumsum() - self.counts

    def _interpolate(self, points: Array, groups: Array) -> tuple[Array, Array, Array]:
        """Return each point's nearest cells, their weights, and their root mean square distance."""
        shape = len(points), self._neighbours
        cells, counts = np.zeros(shape, np.int32), np.zeros(shape)
        for group in np.unique(groups).tolist():
            (own, tree), asking = self._tree(group), np.flatnonzero(groups == group)
            if count := min(self._neighbours, len(own)):
                nearest = own[tree.query(points[asking], [*range(1, count + 1)], eps=SLACK)[1]]
                cells[asking] = nearest[:, np.arange(self._neighbours).clip(max=count - 1)]
                counts[asking, :count] = self.counts[nearest]
        weights, offsets = np.zeros(shape), self._points[cells] - points[:, None]
        if (has_any := counts[:, 0] > 0).any():
            own = interpolating_weights(offsets[has_any], counts[has_any]).astype(float)
            weights[has_any] = own / own.sum(1, keepdims=True)
        distance = np.sqrt(np.einsum("nk,nkd,nkd->n", weights, offsets, offsets))
        return cells, weights, np.where(has_any, distance, np.inf)
