"""The ratio of the target's chance of a step's outcome to a source's, and its diagnostics."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.kernels import gaussian_kernel, pick_landmarks
from trl_unlearn.ops.rows import deviations

# In these units two different moves between categories are many bandwidths apart.
CATEGORY_UNIT = 0.2
# A ratio is taken to change more slowly with the state than with the outcome.
PLACE_BANDWIDTH = 1.0
CENTRES, MATCHES = 48, 32


def effective_share(weights: Array) -> Array:
    """The effective sample size over the number of rows, which are the last axis."""
    squares = np.square(weights).mean(-1)
    share: Array = np.square(weights.mean(-1)) / np.where(squares > 0, squares, np.inf)
    return share


def count_ratio(in_target: Array, source_chance: Array, visits: Array, prior: float) -> Array:
    """As if the target's `visits` were joined by `prior` more, which went as the source's do."""
    ratio: Array = (in_target / source_chance + prior) / (visits + prior)
    return ratio


class StateUnits(NamedTuple):
    """For one action's steps. A move is measured from what a line through the source's expects."""

    centre: Array
    spread: Array
    line: Array
    surprise: Array

    @classmethod
    def of_source(cls, before: Array, after: Array, is_category: Array) -> "StateUnits":
        centre, spread, moves = before.mean(0, dtype=float), deviations(before), after - before
        design = _with_ones((before - centre) / spread)
        line = np.linalg.lstsq(design, moves, rcond=1e-6)[0] * ~is_category
        # Rounding alone must not count as surprise, where the line fits exactly.
        surprise = np.maximum((moves - design @ line).std(0), 1e-3 * spread)
        return cls(centre, spread, line, np.where(is_category, CATEGORY_UNIT, surprise))

    def __call__(self, before: Array, after: Array) -> tuple[Array, Array]:
        """Where each step began, and its outcome."""
        place = (before - self.centre) / self.spread
        return place, (after - before - _with_ones(place) @ self.line) / self.surprise


def _with_ones(columns: Array) -> Array:
    return np.column_stack([columns, np.ones(len(columns))])


class KernelRatio(NamedTuple):
    """1, plus Gaussian bumps on the outcome alone, plus bumps on the place and outcome together."""

    outcomes: Array
    pairs: Array
    heights: Array

    def bumps(self, place: Array, outcome: Array) -> Array:
        alone = gaussian_kernel(outcome, self.outcomes)
        return np.hstack([alone, gaussian_kernel(_pair(place, outcome), self.pairs) / 2])

    def __call__(self, place: Array, outcome: Array) -> Array:
        ratio: Array = 1 + self.bumps(place, outcome) @ self.heights
        return ratio


def _pair(place: Array, outcome: Array) -> Array:
    return np.hstack([place / (PLACE_BANDWIDTH * np.sqrt(place.shape[1])), outcome])


def fit_kernel_ratio(
    target: tuple[Array, Array], source: tuple[Array, Array], prior: float
) -> KernelRatio:
    """Least-squares importance fitting (Kanamori et al., 2009), on places and outcomes.

    Each target step is set against the source's steps that began nearest to it. Their places then
    have one distribution, and what is left of the ratio is that of the outcomes.
    """
    matches = min(MATCHES, len(source[0]))
    _, nearest = KDTree(source[0]).query(target[0], matches)
    rows, times = np.unique(nearest, return_counts=True)
    place, outcome, weight = source[0][rows], source[1][rows], times / matches
    centres = (each[pick_landmarks(each, CENTRES)[0]] for each in (outcome, _pair(place, outcome)))
    flat = KernelRatio(*centres, np.empty(0))  # type: ignore[call-arg]
    bumps = flat.bumps(place, outcome)
    curvature = (bumps.T * weight) @ bumps + prior * np.eye(bumps.shape[1])
    surplus = flat.bumps(*target).sum(0) - weight @ bumps
    return flat._replace(heights=np.linalg.solve(curvature, surplus))


def within_reach(points: Array, source: Array) -> Array:
    """Whether each lies about as near the source's points as the source's own next ones do."""
    # The last tenth, and not a random one: a step's own neighbours in time are unusually near.
    tested = max(1, len(source) // 10)
    tree = KDTree(source[:-tested])
    usual = np.quantile(tree.query(source[-tested:])[0], 0.99)
    near: Array = tree.query(points)[0] <= 1.5 * usual + 1e-6
    return near
