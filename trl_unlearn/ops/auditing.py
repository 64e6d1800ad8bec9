"""A lower bound on epsilon from how well a test tells two neighbouring data sets apart."""

import numpy as np
from scipy import stats

from trl_unlearn.core.interfaces import Array

CONFIDENCE = 0.99


def _highest_rate(errors: Array, trials: int) -> Array:
    """Clopper and Pearson's bound. Two are used together, so each gets half the doubt."""
    bound = stats.beta.ppf((1 + CONFIDENCE) / 2, errors + 1, np.maximum(trials - errors, 1))
    return np.where(errors < trials, bound, 1.0)


def _bounds(scores: Array, present: Array, thresholds: Array, delta: float) -> Array:
    inside, outside = np.sort(scores[present]), np.sort(scores[~present])
    missed = _highest_rate(np.searchsorted(inside, thresholds, "right"), len(inside))
    alarms = len(outside) - np.searchsorted(outside, thresholds, "right")
    alarmed = _highest_rate(alarms, len(outside))
    ratio = np.maximum((1 - delta - missed) / alarmed, (1 - delta - alarmed) / missed)
    bounds: Array = np.log(np.maximum(ratio, 1.0))
    return bounds


def epsilon_lower_bound(scores: Array, present: Array, delta: float) -> float:
    """From independent trials, in which a high score should mean that the canary was present.

    The first quarter chooses the threshold and the rest measure it.
    """
    split = len(scores) // 4
    candidates = np.unique(scores[:split])
    best = _bounds(scores[:split], present[:split], candidates, delta).argmax()
    return float(_bounds(scores[split:], present[split:], candidates[[best]], delta)[0])


def own_rank(errors: Array, own: Array) -> float:
    """The share of other models with a larger error than the `own` one, over `[people, models]`.

    It is 0.5 if no model knows its own people better than the others do.
    """
    mine = np.take_along_axis(errors, own[:, None], 1)
    beaten = (errors > mine).sum(1) + ((errors == mine).sum(1) - 1) / 2
    return float(beaten.mean() / (errors.shape[1] - 1))


def rank_margin(people: int, models: int) -> float:
    """How far `own_rank` strays from 0.5 by chance, 19 times in 20."""
    return float(1.96 * np.sqrt((models + 1) / (12 * (models - 1) * people)))
