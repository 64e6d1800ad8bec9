"""Measures of a column's place and size that follow its units, and that no placeholder moves."""

from typing import Any

import numpy as np

from trl_unlearn.core.interfaces import Array

# An outlier lies beyond a gap that is this many times as wide as the values before it.
GAP = 8
# Up to this many distinct values, the outliers must be a minority of the rows.
FEW_VALUES = 20
# Values this many roundings apart are the same value.
ROUNDINGS = 4
# A tail is heavy if it makes the spread this many times that of the nearest three quarters.
HEAVY = 20


def usual_range(column: Array) -> tuple[float, float]:
    """Return the least and the greatest value that is no outlier. The values must be finite.

    Outliers are a few distinct values far from all the others, such as -9999 for a lost reading.
    It does not matter how often they occur. A long tail has no wide gap, and so has none.
    """
    values, counts = np.unique(column, return_counts=True)
    noise, values = _rounding(column), values.astype(float)
    first, last = (
        _outliers_above(-values[::-1], noise),
        len(values) - _outliers_above(values, noise),
    )
    if len(values) <= FEW_VALUES and 2 * counts[first:last].sum() <= len(column):
        first, last = 0, len(values)
    return float(values[first]), float(values[last - 1])


def _outliers_above(values: Array, noise: float) -> int:
    """Count the outliers at the upper end of distinct, ascending values."""
    count = len(values)
    most = min(max(min(count // 3, 3), count // 20), count - 2)
    kept = np.arange(count - 1 - most, count - 1)  # The candidates for the last usual value.
    widths = values[kept] - values[np.minimum(most, kept - 1)]
    is_cut = (values[kept + 1] - values[kept] > GAP * widths) & (widths > noise * abs(values[kept]))
    return int(count - 1 - kept[is_cut][0]) if is_cut.any() else 0


def _rounding(column: Array) -> float:
    return ROUNDINGS * float(np.finfo(column.dtype).eps) if column.dtype.kind == "f" else 0.0


def centre_and_spread(column: Array) -> tuple[float, float]:
    """Return the mean and the deviation of all but the outliers. A constant has the spread 0."""
    low, high = usual_range(column)
    if high - low <= _rounding(column) * max(abs(low), abs(high)):
        return low, 0.0
    values = column.astype(float)
    # From 0 to 1, where no square overflows or vanishes.
    usual = (values[(low <= values) & (values <= high)] - low) / (high - low)
    return low + (high - low) * float(usual.mean()), (high - low) * float(usual.std())


def bulk_under_a_heavy_tail(column: Array, known: bool = False) -> tuple[float, float] | None:
    """Return the centre and spread of most values, if a heavy tail is `known` or is found.

    Both are means, so that neither is one person's value. Values at the median do not count in
    the spread, since a column may be mostly zeros.
    """
    low, high = usual_range(column)
    values = np.sort(column[(low <= column) & (column <= high)]).astype(float)
    median, quarter = values[len(values) // 2], len(values) // 4
    distances = np.sort(abs(values - median))
    distances = distances[distances > _rounding(column) * abs(median)]
    if len(distances) < FEW_VALUES:
        return None
    spread = float(distances[: len(distances) * 3 // 4].mean())
    if not known and np.square(distances / spread).mean() <= HEAVY**2:
        return None
    return float(values[quarter : len(values) - quarter].mean()), spread


def compressed(scores: Any, strength: Any) -> Any:
    """Leave scores as they are where `strength` is 0. Where it is 1, large ones grow as a 4th root.

    It takes arrays or tensors. Unlike a log, a square root has the same bits anywhere in a batch.
    """
    root = (1 + strength * abs(scores)) ** 0.5
    return scores / (root * root**0.5)


def reward_size(rewards: Array) -> float:
    """Return the root mean square of the rewards that are not 0, or 0 if there are none.

    Leaving out the zeros keeps it steady while an agent learns to be paid more often. A rare large
    reward counts in full, since it may be what the task is about.
    """
    paid = rewards[rewards != 0].astype(float)
    return float(np.sqrt(np.square(paid).mean())) if len(paid) else 0.0
