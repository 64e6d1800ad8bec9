"""Rounding to randomly placed grids, which a small change seldom crosses."""

import math

import numpy as np

from trl_unlearn.core.interfaces import Array


def rounded(values: Array, step: float, offsets: Array) -> Array:
    """Return the middle of each value's cell, or 0 for the cell that 0 is in.

    With uniform `offsets` in [0, 1), a move of d changes a result with a chance of d over `step`.
    """
    cells = np.floor(values / step + offsets)
    return np.where(cells == 0, 0.0, (cells + 0.5 - offsets) * step)


def rounding_error(step: float, count: int) -> float:
    """Return the root mean square norm of the error in rounding `count` values."""
    return step * math.sqrt(count / 12)


def ladder_step(most: float, phase: float) -> float:
    """Return the largest power of two, times 2 to the `phase`, that is not above `most`."""
    return float(2 ** (math.floor(math.log2(most) - phase) + phase))
