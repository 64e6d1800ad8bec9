"""Judges from real steps how much a source is worth once it is aligned."""

from typing import NamedTuple

import numpy as np

from trl_unlearn.alignment.fitting import NEGLIGIBLE, Fit, Output, error_of
from trl_unlearn.alignment.source_model import Comparison, SourceModel
from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.robust import held_out_predictions

# A source with a misfit of m is worth this many real steps over m squared, up to a limit.
STEPS_AT_FULL_MISFIT, MOST_WORTH = 50.0, 20_000.0
# Past this misfit it is worth nothing.
USELESS = 0.6
# Noise is in both the real step and the answer, and so shows about this much more in a gap.
NOISE_ALLOWANCE = 1.5
# What no model predicts cannot be checked either, so noise excuses only this share of a step.
MOST_EXCUSED = 0.7
# In the source's usual change or reward. The real one counts as at least this.
LEAST_SIZE = 0.1
# A constant reward counts as varying by this share of its size.
CONSTANT_REWARD = 0.1
# A start misleads if the rewards that it learned agree less than this with the real ones.
LEAST_AGREEMENT = 0.25
# Noise lowers that agreement, but not the real reward's slope on the source's. Above this slope
# a start is kept.
LEAST_SLOPE = 0.5
# The misfit of such a reward, whose errors may be noise or a true difference.
UNEXPLAINED = 0.3
# A classifier of endings errs near their edge, and the first few prove little.
ENDINGS_EXCUSED, FEW_ENDINGS = 0.2, 5


class Verdict(NamedTuple):
    """`misfit` is the share of a real step that the aligned source still gets wrong.

    A source that `misleads` pays for other things than the target does, as it stands.
    """

    misfit: float
    misleads: bool

    @property
    def worth(self) -> float:
        """The number of real steps that teach as much as the aligned source can."""
        if self.misfit > USELESS:
            return 0.0
        return min(STEPS_AT_FULL_MISFIT / max(self.misfit, 1e-3) ** 2, MOST_WORTH)


def _variation(values: Array) -> float:
    return float(np.abs(values - np.median(values)).mean())


def _misfit(left: float, noise: float, size: float, most: float = MOST_EXCUSED) -> float:
    """Return the share of `size` that is `left`, less what noise in both tasks accounts for."""
    size = max(size, LEAST_SIZE)
    return max(left - min(NOISE_ALLOWANCE * noise, most * size), 0) / size


def agreement(real: Array, answered: Array) -> tuple[float, float]:
    """Return two rewards' correlation, and the highest likely slope of the first on the second.

    If either is constant, both are taken about 0.
    """
    pair = np.array([each.clip(*np.quantile(each, [0.02, 0.98])) for each in (real, answered)])
    if (pair.std(1) > 1e-6 * np.abs(pair).mean(1)).all():
        pair -= pair.mean(1, keepdims=True)
    if not (sizes := np.linalg.norm(pair, axis=1)).all():
        return 1.0, 1.0
    correlation = float(pair[0] @ pair[1] / sizes.prod())
    doubt = 2 * np.sqrt(max(1 - correlation**2, 0) / len(real))
    return correlation, float((correlation + doubt) * sizes[0] / sizes[1])


def misfit_of(source: SourceModel, real: Comparison, fit: Fit) -> float:
    """Return the misfit of the entry, or the reward, that the aligned source gets most wrong."""
    *inputs, reward = fit.outputs
    plain, half = real.features[:, : source.plain_count], max(len(real.reward) // 2, 1)

    def unexplained(values: Array) -> Array:
        """Bound the noise in real steps, since a source's own excuses no more than that."""
        return np.asarray(abs(values - held_out_predictions(plain, values, half)))

    def of_input(own: Output, changes: Array, errors: Array) -> float:
        if source.asks:
            left, noise = own.left, min(errors.mean(), unexplained(changes).mean())
        else:  # A learned model's rare large errors would hide the rest.
            left, noise = own.after, min(own.floor, error_of(unexplained(changes), own.targets))
        return _misfit(left, noise, np.abs(changes).mean())

    entries = zip(inputs, real.changes.T, source.own_errors.T, strict=False)
    misfits = [of_input(*each) for each in entries if each[0].left > NEGLIGIBLE]
    noise = min(source.own_errors[:, -1].mean(), unexplained(real.reward).mean())
    size = _variation(real.reward) or CONSTANT_REWARD * np.abs(real.reward).mean()
    # An answer has noise of its own, where a learned model gives the mean.
    of_reward = _misfit(reward.left, noise, size, MOST_EXCUSED * (2**0.5 if source.asks else 1))
    if not reward.coefficients.size and _agreement(real, fit)[1] > LEAST_SLOPE:
        of_reward = min(of_reward, UNEXPLAINED)
    return float(max([*misfits, of_reward]))


def misfit_of_endings(source: SourceModel, real: Comparison) -> float:
    """Return the share of endings that only one of the tasks has, beyond what chance explains."""
    return max(real.other_endings(FEW_ENDINGS) - float(source.chance_endings) - ENDINGS_EXCUSED, 0)


def _agreement(real: Comparison, fit: Fit) -> tuple[float, float]:
    return agreement(real.reward, real.followed if fit.follows else real.answered)


def misleads(source: SourceModel, real: Comparison, fit: Fit) -> bool:
    correlation, slope = _agreement(real, fit)
    # If the source's own rewards cannot be predicted, only a contrary one is evidence.
    is_predictable = source.own_errors[:, -1].mean() < 1 - USELESS
    least = LEAST_AGREEMENT if is_predictable else -LEAST_AGREEMENT
    return correlation < least and slope < LEAST_SLOPE
