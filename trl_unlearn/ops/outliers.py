"""The bounds past which a column's cells count as outliers, and a message that names such cells."""

import math

import numpy as np

from trl_unlearn.core.interfaces import Array

# A bound lies this many times as far out as the last usual value, and at least so many spreads.
MARGIN, LEAST_REACH = 4, 16
MOST_NAMED = 3
KEEP_THEM = "If they are real values, data.scaling=plain keeps them"


def reaches(low: float, high: float, centre: float, spread: float) -> tuple[float, float]:
    """Return how many spreads below and above the centre a cell may lie, from the usual range.

    Each is a power of two, and nearly always `LEAST_REACH`. The range itself is not stored, since
    its ends are two people's values.
    """
    below, above = (
        max(MARGIN * far / spread, LEAST_REACH) for far in (centre - low, high - centre)
    )
    return 2.0 ** math.ceil(math.log2(below)), 2.0 ** math.ceil(math.log2(above))


def keeps_its_zero(centre: float, spread: float) -> bool:
    """Return whether a linear reward measures a feature from 0, and not from its centre.

    From 0, the reward of a sum of rows is the sum of their rewards. Far from 0, as timestamps are,
    the constant would swamp the differences between rewards.
    """
    return abs(centre) <= LEAST_REACH * spread


def name_cells(cells: Array, is_outlier: Array, first_row: int = 0) -> str:
    """Describe the marked cells by value, count and first rows. Both arrays are `[rows, k]`."""
    values, counts = np.unique(cells[is_outlier], return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:MOST_NAMED]
    named = [
        f"{values[at]:.12g} in {counts[at]:,} cell{'s' * int(counts[at] > 1)}" for at in commonest
    ]
    if others := len(values) - len(named):
        named.append(f"{others:,} more value{'s' * (others > 1)}")
    rows = first_row + np.flatnonzero(is_outlier.any(1))
    first = ", ".join(map(str, rows[:MOST_NAMED])) + ", ..." * (len(rows) > MOST_NAMED)
    return f"{', '.join(named)} (row{'s' * (len(rows) > 1)} {first}, counted from 0)"
