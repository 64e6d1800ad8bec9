"""Estimates the density ratio p_target(s' | s, a) / p_source(s' | s, a), with diagnostics."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.kernels import gaussian_kernel, pick_landmarks
from trl_unlearn.ops.rows import LIMIT, centres_and_spreads, deviations

# In these units two different moves between categories are many bandwidths apart.
CATEGORY_UNIT = 0.2
# A ratio is taken to change more slowly with the state than with the outcome.
STATE_BANDWIDTH = 1.0
CENTRES, MATCHES = 48, 32


def effective_share(weights: Array) -> Array:
    """Return the effective sample size as a share of the rows, which are the last axis."""
    squares = np.square(weights).mean(-1)
    share: Array = np.square(weights.mean(-1)) / np.where(squares > 0, squares, np.inf)
    return share


def count_ratio(in_target: Array, source_chance: Array, visits: Array, prior: float) -> Array:
    """Estimate the ratio from counts, shrunk towards 1 by `prior` pseudo-visits."""
    return (in_target / source_chance + prior) / (visits + prior)


def is_within_limit(before: Array, after: Array, centre: Array, spread: Array) -> Array:
    """Return which entries of each transition have no placeholder at either end."""
    within: Array = np.maximum(abs(before - centre), abs(after - centre)) / spread <= LIMIT
    return within


class StateUnits(NamedTuple):
    """Standardises one action's transitions: states, and moves' residuals from a linear model.

    Both are clipped to each entry's `limit`.
    """

    centre: Array
    spread: Array
    line: Array
    residual_scale: Array
    limit: Array = np.array(np.inf)

    @classmethod
    def fit(
        cls, before: Array, after: Array, in_target: Array, is_category: Array, has_units: Array
    ) -> "StateUnits":
        """Fit to a source's transitions. An entry that is constant there is scaled by the target.

        One that is constant in both gets an infinite spread, and so is read as 0.
        """
        wide = before.astype(float)
        centre, spread, moves = wide.mean(0), deviations(wide), after - wide
        if has_units.any():
            centre[has_units], spread[has_units] = centres_and_spreads(before[:, has_units])
        if (is_flat := spread == 0).any():
            both = centres_and_spreads(np.vstack([before, after, in_target])[:, is_flat])[1]
            spread[is_flat] = np.where(both > 0, both, np.inf)
        limit = np.where(has_units, LIMIT, np.inf)
        design = _with_ones(((wide - centre) / spread).clip(-limit, limit))
        usual = (is_within_limit(before, after, centre, spread) | ~has_units).all(1)
        if usual.sum() > design.shape[1]:
            design, moves = design[usual], moves[usual]
        line = np.linalg.lstsq(design, moves, rcond=1e-6)[0] * ~is_category
        # The floor keeps rounding error from being magnified where the line fits exactly.
        residual = np.maximum((moves - design @ line).std(0), 1e-3 * spread)
        return cls(centre, spread, line, np.where(is_category, CATEGORY_UNIT, residual), limit)

    def __call__(self, before: Array, after: Array) -> tuple[Array, Array]:
        """Return each transition's standardised start state, and its standardised residual."""
        before, limit = before.astype(float), self.limit
        state = ((before - self.centre) / self.spread).clip(-limit, limit)
        residual = (after - before - _with_ones(state) @ self.line) / self.residual_scale
        return state, residual.clip(-limit, limit)


def _with_ones(columns: Array) -> Array:
    return np.column_stack([columns, np.ones(len(columns))])


class KernelRatio(NamedTuple):
    """A ratio of 1 plus Gaussian bumps, on the outcome alone and on the (state, outcome) pair."""

    outcomes: Array
    pairs: Array
    heights: Array

    def bumps(self, state: Array, outcome: Array) -> Array:
        alone = gaussian_kernel(outcome, self.outcomes)
        return np.hstack([alone, gaussian_kernel(_pair(state, outcome), self.pairs) / 2])

    def __call__(self, state: Array, outcome: Array) -> Array:
        ratio: Array = 1 + self.bumps(state, outcome) @ self.heights
        return ratio


def _pair(state: Array, outcome: Array) -> Array:
    return np.hstack([state / (STATE_BANDWIDTH * np.sqrt(state.shape[1])), outcome])


def fit_kernel_ratio(
    target: tuple[Array, Array], source: tuple[Array, Array], prior: float
) -> KernelRatio:
    """Fit a ratio by least-squares importance fitting (Kanamori et al., 2009).

    Each target step is matched with the source steps that start nearest to it. Both sides then have
    the same distribution of states, so the ratio that remains is that of the outcomes.
    """
    matches = min(MATCHES, len(source[0]))
    _, nearest = KDTree(source[0]).query(target[0], matches)
    rows, times = np.unique(nearest, return_counts=True)
    state, outcome, weight = source[0][rows], source[1][rows], times / matches
    centres = (each[pick_landmarks(each, CENTRES)[0]] for each in (outcome, _pair(state, outcome)))
    flat = KernelRatio(*centres, np.empty(0))  # type: ignore[call-arg]
    bumps = flat.bumps(state, outcome)
    curvature = (bumps.T * weight) @ bumps + prior * np.eye(bumps.shape[1])
    surplus = flat.bumps(*target).sum(0) - weight @ bumps
    return flat._replace(heights=np.linalg.solve(curvature, surplus))


def within_reach(points: Array, source: Array) -> Array:
    """Return a mask of the points that lie about as near to the source's as its own new ones do."""
    # Hold out the last tenth, not a random one: consecutive steps are unusually close.
    tested = max(1, len(source) // 10)
    tree = KDTree(source[:-tested])
    usual = np.quantile(tree.query(source[-tested:])[0], 0.99)
    near: Array = tree.query(points)[0] <= 1.5 * usual + 1e-6
    return near
