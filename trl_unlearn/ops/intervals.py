"""A figure over seeds, and how far other seeds might move it. Seeds are the first axis."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

CONFIDENCE = 0.95
RESAMPLES = 2_000

Floats = NDArray[np.float64]


def interquartile_mean(values: ArrayLike, axis: int = 0) -> Floats:
    """Without the lowest and the highest quarter, rounded down: of under four, it is the mean."""
    return np.asarray(stats.trim_mean(values, 0.25, axis=axis))


def bootstrap_interval(
    values: ArrayLike, confidence: float = CONFIDENCE
) -> tuple[Floats, Floats] | None:
    """The percentile interval of the interquartile mean. One seed has none.

    The draws are fixed and the values sorted, so the same values give the same interval in any
    order, whether alone or as one point of a curve.
    """
    ordered = np.sort(np.asarray(values, float), axis=0)
    if len(ordered) < 2:
        return None
    low, high = stats.bootstrap(
        (ordered,),
        interquartile_mean,
        n_resamples=RESAMPLES,
        batch=50,
        confidence_level=confidence,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return np.asarray(low), np.asarray(high)
