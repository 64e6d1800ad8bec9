"""The maths of asking a mentor for help: query rates, and the gate's distance metric."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.scaling import usual_range

# A scale so large that in any units only equal values are near. Its square fits in a float64.
APART = 1e100
# What stands for it in a run without `standardise`. It suits inputs of about unit size.
FAR = 1e6
# Among fewer distinct values than this, placeholders cannot be told from measurements.
LEAST_VALUES = 6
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
    """Return 1 / std of each column, without its placeholders. With too little data it is `APART`.

    A spread that is too wide makes strange states seem familiar, so every doubt narrows it.
    """
    inverse = np.full(rows.shape[1], APART)
    for at, column in enumerate(rows.T):
        if len(values := np.unique(column)) >= LEAST_VALUES:
            # Of the distinct values: strange states are asked about, so they may be most answers.
            low, high = usual_range(values)
            usual = column[(low <= column) & (column <= high)].astype(float)
            # From a middle value, so that equal values have a deviation of exactly 0.
            spread = _clipped_deviation(usual - np.quantile(usual, 0.5, method="nearest"))
            inverse[at] = 1 / spread if spread > 1 / APART else APART
    return inverse


def floored_inverse_spread(rows: Array) -> Array:
    """Return 1 / std of each column, up to `FAR`, as a run without `standardise` measures it."""
    if len(rows) < 2:
        return np.full(rows.shape[1], FAR)
    inverse: Array = 1 / np.maximum(_clipped_deviation(rows), 1 / FAR)
    return inverse


def _clipped_deviation(rows: Array) -> Any:
    """Return the std along the first axis, with the outer deciles clipped to tame a long tail."""
    return rows.clip(*np.quantile(rows, [0.1, 0.9], 0, method="nearest")).std(0, dtype=float)


def gradient_metric(gradients: Array) -> Array:
    """Return a linear map that keeps lengths along the gradients' main axis, and shrinks others."""
    strength, axes = np.linalg.eigh(gradients.T @ gradients)
    if not strength[-1] > 0:
        return np.eye(len(axes))
    transform: Array = axes * np.sqrt((strength / strength[-1]).clip(LEAST_SCALE**2))
    return transform


def action_box(actions: Array, margins: Array) -> Array:
    """Return the least and greatest action within `margins` of each entry: `[..., 2, entries]`.

    They are rounded towards the action, so that rounding never widens what an answer vouches for.
    """
    centre = actions.astype(np.promote_types(actions.dtype, np.float32))[..., None, :]
    corners = (centre + np.stack([-margins, margins])).astype(centre.dtype)
    is_too_far = np.abs(corners - centre.astype(float)) > margins
    box: Array = np.where(is_too_far, np.nextafter(corners, centre), corners)
    return box
