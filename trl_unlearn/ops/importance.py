"""Importance sampling of logged episodes, and intervals over the people who played them."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.intervals import CONFIDENCE

# A larger weight leaves no effective sample anyway, and this one's square is still finite.
MOST_LOG_WEIGHT = 200.0


class Estimate(NamedTuple):
    """A value, and each unit's `influence`: how much lower it would be without that unit."""

    value: float
    influence: Array


def mean_of(values: Array) -> Estimate:
    return Estimate(float(values.mean()), (values - values.mean()) / len(values))


def effective_count(weights: Array) -> float:
    """Return how many equal weights would give a mean that is as steady."""
    scaled = weights / (weights.max() or 1)
    return float(scaled.sum() ** 2 / (np.square(scaled).sum() or 1))


def margin(influence: Array, effective_people: float) -> float:
    """Return half the width of Student's interval, given each person's influence."""
    freedom = max(effective_people - 1, 1)
    variance = np.square(influence).sum() * (freedom + 1) / freedom
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2) * np.sqrt(variance))


def running_weights(ratios: Array, time: Array) -> Array:
    """Return the product of the ratios so far in each row's episode, whose `time` counts from 0."""

    def running_sum(values: Array) -> Array:
        total = values.cumsum()
        return np.asarray(total - (total - values)[np.arange(len(time)) - time])

    logs = running_sum(np.log(np.where(ratios > 0, ratios, 1)))
    return np.where(
        running_sum((ratios <= 0).astype(int)), 0, np.exp(logs.clip(max=MOST_LOG_WEIGHT))
    )


def weighted_sum(terms: Array, weights: Array, time: Array) -> Estimate:
    """Return the sum over time of the rows' weighted mean, with each episode's influence.

    An episode that has ended goes on with its last weight and terms of 0. With rewards for terms,
    this is per-decision weighted importance sampling, and with TD errors the doubly robust
    estimate's correction (Thomas and Brunskill, 2016).
    """
    first = np.flatnonzero(time == 0)
    last, steps = np.append(first[1:], len(time)) - 1, int(time.max()) + 1
    ended = np.bincount(time[last] + 1, weights[last], steps + 1)[:steps].cumsum()
    totals = np.bincount(time, weights) + ended
    totals[totals == 0] = np.inf
    means = np.bincount(time, weights * terms) / totals
    while_on = np.add.reduceat(weights / totals[time] * (terms - means[time]), first)
    afterwards = np.append((means / totals)[::-1].cumsum()[::-1], 0)[time[last] + 1]
    return Estimate(float(means.sum()), while_on - weights[last] * afterwards)
