"""Weighted ridge regression on TD targets, factorised once and reused for every backup."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from trl_unlearn.core.interfaces import Array

# Maps each (state, action)'s weighted sum of TD targets to coefficients, `[features, actions]`.
Solve = Callable[[Array], Array]


class Tally(NamedTuple):
    """Transitions aggregated into weighted sums for each distinct (state, action) pair.

    `moves` is a sparse matrix, `[pairs, states]`, of discounted weights.
    """

    state: Array
    action: Array
    weight: Array
    reward: Array
    moves: Any

    def target_sums(self, value: Array) -> Array:
        sums: Array = self.reward + self.moves @ value
        return sums


def tally(
    state: Array,
    action: Array,
    reward: Array,
    discount: Array,
    reached: Array,
    weight: Array,
    states: int,
) -> Tally:
    pairs, which = np.unique(action * states + state, return_inverse=True)
    return Tally(
        pairs % states,
        pairs // states,
        np.bincount(which, weight),
        np.bincount(which, weight * reward),
        sparse.csr_array((weight * discount, (which, reached)), (len(pairs), states)),
    )


class RidgeDesign(Protocol):
    """A design matrix over a set of states. Each action has its own coefficients."""

    def solver(self, rows: Tally, actions: int, ridge: float) -> tuple[Solve, Array]:
        """Return a solver for these rows, and the inverse penalised Gram matrices for `width`."""

    def predict(self, coefficients: Array) -> Array:
        """Return the fitted values, `[states, actions]`."""

    def width(self, inverse: Array, ridge: float) -> Array:
        """Return the fit's standard error under unit noise, `[states, actions]`."""


class DenseDesign(NamedTuple):
    """A design of dense features. `unexplained` is the kernel variance that they leave out."""

    features: Array
    unexplained: Array | float = 0.0

    def solver(self, rows: Tally, actions: int, ridge: float) -> tuple[Solve, Array]:
        taken = [np.flatnonzero(rows.action == action) for action in range(actions)]
        own = [self.features[rows.state[at]] for at in taken]
        grams = [(x.T * rows.weight[at]) @ x for x, at in zip(own, taken, strict=True)]
        inverse = np.linalg.inv(np.array(grams) + ridge * np.eye(self.features.shape[1]))

        def solve(sums: Array) -> Array:
            parts = zip(inverse, own, taken, strict=True)
            return np.column_stack([each @ (sums[at] @ x) for each, x, at in parts])

        return solve, inverse

    def predict(self, coefficients: Array) -> Array:
        return self.features @ coefficients

    def width(self, inverse: Array, ridge: float) -> Array:
        explained = [np.einsum("sf,sf->s", self.features @ each, self.features) for each in inverse]
        widths: Array = np.sqrt((np.array(explained) + self.unexplained / ridge).clip(0)).T
        return widths


class CellDesign(NamedTuple):
    """A one-hot design: `places` indexes a table of `size` rows, plus one for unknown states."""

    places: Array
    size: int

    def solver(self, rows: Tally, actions: int, ridge: float) -> tuple[Solve, Array]:
        def table(values: Array) -> Array:
            filled = np.zeros((self.size + 1, actions))
            filled[self.places[rows.state], rows.action] = values
            return filled

        inverse = 1 / (table(rows.weight) + ridge)
        return lambda sums: inverse * table(sums), inverse

    def predict(self, coefficients: Array) -> Array:
        return coefficients[self.places]

    def width(self, inverse: Array, ridge: float) -> Array:
        return np.sqrt(inverse[self.places])


class Regression:
    """Fits a trend that all actions share, and then each action's detail on the residuals.

    Where there are no rows, the fit falls back on the trend: 0 may be far from every value.
    """

    def __init__(
        self, trend: DenseDesign, detail: RidgeDesign, rows: Tally, actions: int, ridge: float
    ) -> None:
        self._trend, self.rows = trend, rows
        states, self._which = np.unique(rows.state, return_inverse=True)
        weights = np.bincount(self._which, rows.weight)
        by_state = rows._replace(state=states, action=np.zeros_like(states), weight=weights)
        self._solve_trend, _ = trend.solver(by_state, 1, ridge)
        self._solve_detail, self.inverse = detail.solver(rows, actions, ridge)

    def fit(self, sums: Array) -> dict[str, Array]:
        trend = self._solve_trend(np.bincount(self._which, sums))
        rest = sums - self.rows.weight * self._trend.predict(trend)[self.rows.state, 0]
        return {"trend": trend, "detail": self._solve_detail(rest)}
