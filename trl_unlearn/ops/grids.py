"""Rounding to randomly placed grids, which a small change seldom crosses."""

import math

import numpy as np

from trl_unlearn.core.interfaces import Array

# In steps. No line of a grid is nearer to 0, so a coefficient that does nothing never crosses one.
DEAD_ZONE = 0.25


def rounded(values: Array, step: float, offsets: Array) -> Array:
    """Return the middle of each value's cell, or 0 near 0. The grid is symmetric about 0.

    With uniform `offsets` in [0, 1), a move of d changes a result with a chance of d / step or
    less.
    """
    cells = np.floor(np.abs(values) / step - DEAD_ZONE + offsets)
    return np.where(cells < 1, 0.0, np.sign(values) * (cells + 0.5 + DEAD_ZONE - offsets) * step)


def rounding_error(step: float, count: int) -> float:
    """Return the root mean square norm of the error in rounding `count` values."""
    return step * math.sqrt(count / 12)


def ladder_step(most: float, phase: float) -> float:
    """Return the largest power of two, times 2 to the `phase`, that is not above `most`."""
    return float(2 ** (math.floor(math.log2(most) - phase) + phase))
