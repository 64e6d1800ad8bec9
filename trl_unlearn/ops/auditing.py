"""Membership-inference statistics for audits, such as an empirical lower bound on epsilon."""

import numpy as np
from scipy import stats

from trl_unlearn.core.interfaces import Array

CONFIDENCE = 0.99


def _highest_rate(errors: Array, trials: int) -> Array:
    """Return the Clopper-Pearson upper bound on an error rate, at half the significance level."""
    bound = stats.beta.ppf((1 + CONFIDENCE) / 2, errors + 1, np.maximum(trials - errors, 1))
    return np.where(errors < trials, bound, 1.0)


def _bounds(scores: Array, present: Array, thresholds: Array, delta: float) -> Array:
    inside, outside = np.sort(scores[present]), np.sort(scores[~present])
    missed = _highest_rate(np.searchsorted(inside, thresholds, "right"), len(inside))
    alarms = len(outside) - np.searchsorted(outside, thresholds, "right")
    alarmed = _highest_rate(alarms, len(outside))
    ratio = np.maximum((1 - delta - missed) / alarmed, (1 - delta - alarmed) / missed)
    return np.log(np.maximum(ratio, 1.0))


def epsilon_lower_bound(scores: Array, present: Array, delta: float) -> float:
    """Bound epsilon from below, from independent trials that score high if a canary is present.

    The first quarter of the trials chooses the threshold, and the rest measure its error rates.
    """
    split = len(scores) // 4
    candidates = np.unique(scores[:split])
    best = _bounds(scores[:split], present[:split], candidates, delta).argmax()
    return float(_bounds(scores[split:], present[split:], candidates[[best]], delta)[0])


def best_distinguisher(numbers: Array, present: Array) -> tuple[int, Array]:
    """Return the column of `[trials, n]` that best predicts `present`, and its predictions.

    Only the first quarter is used to choose, as in `epsilon_lower_bound`, so the rest can measure.
    """
    split = len(numbers) // 4
    inside, outside = numbers[:split][present[:split]], numbers[:split][~present[:split]]
    gaps = inside.mean(0) - outside.mean(0)
    spreads = inside.std(0) + outside.std(0) + 1e-9 * np.abs(numbers[:split]).max(0) + 1e-30
    best = int(np.argmax(np.abs(gaps) / spreads))
    middle = outside[:, best].mean() + gaps[best] / 2
    return best, (gaps[best] * (numbers[:, best] - middle) > 0).astype(float)


def own_rank(errors: Array, own: Array) -> float:
    """Return the share of other models that err more on a person than the one trained on them.

    `errors` is `[people, models]`, and `own` indexes each person's model. Chance level is 0.5.
    """
    mine = np.take_along_axis(errors, own[:, None], 1)
    beaten = (errors > mine).sum(1) + ((errors == mine).sum(1) - 1) / 2
    return float(beaten.mean() / (errors.shape[1] - 1))


def rank_margin(people: int, models: int) -> float:
    """Return the half-width of the 95% range of `own_rank` around 0.5 under pure chance."""
    return float(1.96 * np.sqrt((models + 1) / (12 * (models - 1) * people)))
