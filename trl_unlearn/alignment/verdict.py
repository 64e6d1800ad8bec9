"""Judges from real steps how much a source is worth once it is aligned."""

from typing import NamedTuple

import numpy as np

from trl_unlearn.alignment.fitting import Fit, Output
from trl_unlearn.alignment.source_model import Comparison, SourceModel
from trl_unlearn.core.interfaces import Array

# A source with a misfit of m is worth this many real steps over m squared, up to a limit.
STEPS_AT_FULL_MISFIT, MOST_WORTH = 50.0, 20_000.0
# Past this misfit it is worth nothing.
USELESS = 0.6
# Noise is in both the real step and the answer, and so shows about this much more in a gap.
NOISE_ALLOWANCE = 1.5
# Rewards count as constant if they vary by less than this share of their size.
LEAST_VARIATION = 0.1
# A start misleads if the rewards that it learned agree less than this with the real ones.
LEAST_AGREEMENT = 0.25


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


def _varies(values: Array) -> bool:
    return _variation(values) > LEAST_VARIATION * np.abs(values).mean()


def _excess(output: Output, size: float, has_noise: bool) -> float:
    return max(output.after - NOISE_ALLOWANCE * output.floor * has_noise, 0) / max(size, 0.1)


def agreement(real: Array, answered: Array) -> float:
    """Return the correlation of two rewards or, if one hardly varies, the cosine between them."""
    pair = np.array([each.clip(*np.quantile(each, [0.02, 0.98])) for each in (real, answered)])
    if _varies(pair[0]) and _varies(pair[1]):
        pair -= pair.mean(1, keepdims=True)
    sizes = np.linalg.norm(pair, axis=1)
    return float(pair[0] @ pair[1] / sizes.prod()) if sizes.all() else 1.0


def judge(source: SourceModel, real: Comparison, fit: Fit) -> Verdict:
    *inputs, reward = fit.outputs
    sizes = np.abs(real.changes).mean(0)
    of_inputs = np.mean([_excess(*each, True) for each in zip(inputs, sizes, strict=True)])
    # Noise in a source's rewards excuses only as much as the real ones vary.
    size = max(_variation(real.reward), LEAST_VARIATION * np.abs(real.reward).mean())
    of_reward = _excess(reward, size, _varies(real.reward))
    agrees = agreement(real.reward, real.followed if fit.follows else real.answered)
    # If the source's own rewards cannot be predicted, only a contrary one is evidence.
    is_predictable = source.own_errors[:, -1].mean() < 1 - USELESS
    return Verdict(
        max(float(of_inputs), of_reward),
        agrees < (LEAST_AGREEMENT if is_predictable else -LEAST_AGREEMENT),
    )
