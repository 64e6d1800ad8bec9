"""The interquartile mean over seeds, and its bootstrap interval. Seeds are the first axis."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

CONFIDENCE = 0.95
RESAMPLES = 2_000

Floats = NDArray[np.float64]


class Spread(NamedTuple):
    """A sample's standard deviation, and the ends of a confidence interval for its mean."""

    sd: float
    low: float
    high: float


def spread(values: Sequence[float]) -> Spread:
    """Return the spread of two or more values, with Student's t interval at `CONFIDENCE`."""
    from scipy.special import stdtrit  # It is slow to import, and most commands do without.

    mean, sd = statistics.fmean(values), statistics.stdev(values)
    margin = float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2)) * sd / len(values) ** 0.5
    return Spread(sd, mean - margin, mean + margin)


def interquartile_mean(values: ArrayLike, axis: int = 0) -> Floats:
    """Average the middle half. Quarters round down, so under four values give the plain mean."""
    return np.asarray(stats.trim_mean(values, 0.25, axis=axis))


def bootstrap_interval(
    values: ArrayLike, confidence: float = CONFIDENCE
) -> tuple[Floats, Floats] | None:
    """Return the percentile interval of the interquartile mean, or None for a single seed.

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
