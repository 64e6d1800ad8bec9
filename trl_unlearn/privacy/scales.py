"""Estimates each feature's scale and centre with differential privacy, given no bounds on either.

There are two Gaussian releases. A histogram over exponents gives the scales, and then one over
values, in bins that those set, gives the centres. Each reads one random vote of each unit.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from trl_unlearn.core.interfaces import Array

# Sizes from 8**-20 to 8**18 are counted at the powers of 8.
OCTAVES, LOWEST, EXPONENTS = 3, -20, 39
# The chance that noise alone stands out anywhere in the histograms of exponents.
FALSE_ALARM = 1e-3
# Times the geometric mean, this is near the root mean square both of normal and of equal sizes.
TO_SPREAD = 1.2
# In scales: the width of a bin of values, and the least distance of an outlier from the centre.
BIN_WIDTH, LEAST_REACH = 4, 64
# The part of the noise's budget that the scales get. The centres get the rest.
SCALE_SHARE = 0.6
CELLS_PER_PASS = 2**20


class PrivateScales(NamedTuple):
    """Each column's estimates. `centre` is NaN where none stood out from the noise.

    A cell is an outlier beyond `reach` scales, and `has_outliers` says that many units have one.
    """

    scale: Array
    reach: Array
    centre: Array
    has_outliers: Array


def private_scales(
    responses: Array,
    others: Array | None,
    units: int,
    noise: float,
    log_delta: float,
    secret: np.random.Generator,
) -> PrivateScales | None:
    """Return the estimates, or None if there are too few units to find even a common scale.

    `responses` has one row for each unit, and `units` is their public count. A scale is that of the
    differences from `others`, the other response of the same vote, or without those, from another
    unit's response. It all costs one Gaussian release with `noise`, and a delta of e**`log_delta`.
    """
    if (found := _scales(*noisy_exponents(responses, others, units, noise, secret))) is None:
        return None
    scale, reach = found
    centre, has_outliers = np.full(len(scale), np.nan), np.zeros(len(scale), bool)
    for at, column in enumerate(responses.T):
        bins = np.round(column.astype(float) / (width := BIN_WIDTH * scale[at]))
        bins, sizes = common_bins(bins, len(scale), noise, log_delta, secret)
        if len(bins):
            is_near = BIN_WIDTH * abs(bins - bins[sizes.argmax()]) <= reach[at]
            # A few units' common value, say a placeholder, is no centre for values spread widely.
            if 4 * sizes[is_near].sum() > units:
                centre[at] = width * np.average(bins[is_near], weights=sizes[is_near])
                has_outliers[at] = not is_near.all()
    return PrivateScales(scale, reach, centre, has_outliers)


def noisy_exponents(
    responses: Array, others: Array | None, units: int, noise: float, secret: np.random.Generator
) -> tuple[Array, float]:
    """Return the noisy counts of the differences' exponents, and the noise's standard deviation."""
    std = noise / math.sqrt(SCALE_SHARE)
    if others is None:
        first, second = paired_in(secret.integers(max(1, units // 2), size=len(responses)))
        # A new unit may replace a pair, and two rows' counts are at most √2 apart.
        responses, others, std = responses[first], responses[second], std * math.sqrt(2)
    return secret.normal(exponent_counts(responses, others), std), std


def paired_in(buckets: Array) -> tuple[Array, Array]:
    """Return the first two units of each bucket that has two. One unit changes one pair at most."""
    order = np.argsort(buckets, kind="stable")
    _, starts, sizes = np.unique(buckets[order], return_index=True, return_counts=True)
    return order[starts[sizes > 1]], order[starts[sizes > 1] + 1]


def exponent_counts(first: Array, second: Array) -> Array:
    """Count the rows' differences by column and exponent. Each row adds a vector of norm 1, or 0.

    A size is split between the two exponents around it, so that their mean is its own. Zeros are
    left out, which leaves a row of sparse features more weight for each of the others.
    """
    width = first.shape[1]
    counts, step = np.zeros(width * EXPONENTS), max(1, CELLS_PER_PASS // width)
    for start in range(0, len(first), step):
        sizes = abs(first[start : start + step].astype(float) - second[start : start + step])
        places = np.log2(sizes.clip(2.0 ** (OCTAVES * LOWEST))) / OCTAVES - LOWEST
        lower = np.minimum(places.astype(np.int64), EXPONENTS - 2)
        upper_share = np.minimum(places - lower, 1)
        shares = np.stack([1 - upper_share, upper_share]) * (sizes > 0)
        shares /= np.sqrt(np.square(shares).sum((0, 2))).clip(1e-9)[:, None]
        for above, weights in enumerate(shares):
            bins = lower + above + EXPONENTS * np.arange(width)
            counts += np.bincount(bins.ravel(), weights.ravel(), len(counts))
    return counts.reshape(width, EXPONENTS)


def common_bins(
    bins: Array, columns: int, noise: float, log_delta: float, secret: np.random.Generator
) -> tuple[Array, Array]:
    """Return the bins of one column that many units fall in, and their noisy counts.

    A unit is in one bin of each of the `columns`, so it moves all the counts by their root in norm.
    Only bins that hold a unit get noise. So the threshold is set for the chance to be at most
    e**`log_delta` that any bin is shown which holds that unit alone.
    """
    distinct, counts = np.unique(bins, return_counts=True)
    noisy = secret.normal(counts, std := noise * math.sqrt(columns / (1 - SCALE_SHARE)))
    is_shown = noisy > 1 - std * special.ndtri_exp(log_delta - math.log(columns))
    return distinct[is_shown] + 0.0, noisy[is_shown]  # A bin of -0.0 would show a unit's sign.


def _scales(noisy: Array, std: float) -> tuple[Array, Array] | None:
    """Read each column's scale and reach off its noisy counts.

    The sum over the columns stands out far sooner than any one does. It gives the scale of those
    that do not stand out, and of those that are within a factor of 2 of it.
    """
    threshold = -std * special.ndtri(FALSE_ALARM / noisy.size)
    own = np.array([_octaves(counts, threshold) for counts in noisy])
    common = _octaves(noisy.sum(0), threshold * math.sqrt(len(noisy)))
    if np.isnan(common[0]):
        if np.isnan(own).all():
            return None
        common = np.nanmedian(own, 0)
    size, top = np.where(np.isnan(own), common, own).T
    scale = 2 ** np.round(np.where(abs(size - common[0]) < 1, common[0], size))
    return scale, np.maximum(LEAST_REACH, 2 ** (np.ceil(top) + OCTAVES) / scale)


def _octaves(counts: Array, threshold: float) -> Array:
    """Return the log2 of the usual size and of the end of its tail, or NaNs if none stands out.

    The lowest large peak is the usual one: a placeholder makes another, far above it.
    """
    padded = np.pad(counts, 1)
    is_peak = (counts >= padded[:-2]) & (counts >= padded[2:])
    if not (peaks := np.flatnonzero(is_peak & (counts > max(threshold, counts.max() / 4)))).size:
        return np.full(2, np.nan)
    peak = end = int(peaks[0])
    while threshold < padded[end + 2] < counts[end]:
        end += 1
    middle = peak + np.average([-1, 0, 1], weights=padded[peak : peak + 3].clip(0))
    return np.array([OCTAVES * (middle + LOWEST) + math.log2(TO_SPREAD), OCTAVES * (end + LOWEST)])
