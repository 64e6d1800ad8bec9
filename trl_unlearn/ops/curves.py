"""Aligns learning curves that were logged at different steps."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray


def aligned(
    curves: Sequence[Mapping[int, float]], most: int
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return up to `most` common steps, the last included, and each curve's latest value at each.

    The steps begin once every curve has a point. Nothing is interpolated.
    """
    begins = max(map(min, curves))
    steps = np.array(sorted({step for curve in curves for step in curve if step >= begins}))
    if len(steps) > most:
        steps = steps[np.linspace(0, len(steps) - 1, most).round().astype(int)]
    values = []
    for curve in curves:
        own = sorted(curve)
        values.append([curve[own[at - 1]] for at in np.searchsorted(own, steps, "right")])
    return steps, np.array(values, float)
