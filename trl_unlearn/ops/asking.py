"""The maths of asking a mentor for help: query rates, and the gate's distance metric."""

from dataclasses import dataclass

import numpy as np

from trl_unlearn.core.interfaces import Array

# A scale so large that two categories, or two values of a constant feature, are never near.
APART = 1e6
# A learned distance shortens no direction by more than this factor.
LEAST_SCALE = 0.1


@dataclass(frozen=True)
class Rates:
    """Schedules the random mentor checks and the gate's radius over a run.

    A fixed value of None selects the rate of Plaut, Liévano-Karim, Zhu and Russell for `dims`.
    """

    steps: int
    dims: int
    doubling: bool
    fixed_checks: float | None
    fixed_radius: float | None

    def horizon(self, step: int) -> int:
        """Return the run's length or, with doubling, that of the epoch of `step` (from 0)."""
        return 1 << (step + 1).bit_length() - 1 if self.doubling else self.steps

    def checks(self, step: int) -> float:
        from_paper: float = self.horizon(step) ** ((2 * self.dims + 1) / (2 * self.dims + 2))
        return from_paper if self.fixed_checks is None else self.fixed_checks

    def chance(self, step: int) -> float:
        return self.checks(step) / self.horizon(step)

    def radius(self, step: int) -> float:
        from_paper: float = self.horizon(step) ** (-1 / (self.dims + 1))
        return from_paper if self.fixed_radius is None else self.fixed_radius


def inverse_spread(rows: Array) -> Array:
    """Return 1 / std of each column: huge with too little data, so that few states seem familiar.

    The outer deciles are clipped, or one outlier would make all the other states seem close.
    """
    if len(rows) < 2:
        return np.full(rows.shape[1], APART)
    clipped = rows.clip(*np.quantile(rows, [0.1, 0.9], 0, method="nearest"))
    inverse: Array = 1 / np.maximum(clipped.std(0, dtype=float), 1 / APART)
    return inverse


def gradient_metric(gradients: Array) -> Array:
    """Return a linear map that keeps lengths along the gradients' main axis, and shrinks others."""
    strength, axes = np.linalg.eigh(gradients.T @ gradients)
    if not strength[-1] > 0:
        return np.eye(len(axes))
    transform: Array = axes * np.sqrt((strength / strength[-1]).clip(LEAST_SCALE**2))
    return transform
