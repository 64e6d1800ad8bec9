"""The maths of cloning and of implicit Q-learning (IQL; Kostrikov, Nair and Levine, 2022)."""

import math

import torch
from torch import Tensor

# No logged action counts more than this many times as much as a typical one, or less than 1 / it.
MOST_WEIGHT = 100.0
# Nor does a continuous action move further from the clone's, in the log's deviations there.
MOST_SHIFT = 2.0
# Shards agree on an effect once its mean is this many standard errors from 0.
STANDARD_ERRORS = 2.0


def expectile_weight(advantage: Tensor, expectile: float) -> Tensor:
    """Return each squared error's weight. Above 0.5, V leans to the better logged actions."""
    return torch.where(advantage > 0, expectile, 1 - expectile)


def sharpness(scale: Tensor, beta: float) -> Tensor:
    """Return the weight of an advantage in a log probability: `beta` for each `scale` of it."""
    return beta / scale.where(scale > 0, torch.inf)


def tilted_logits(logits: Tensor, tilt: Tensor) -> Tensor:
    """Return the logits of chances that are multiplied by exp(`tilt`), within limits."""
    return logits + tilt.clamp(-math.log(MOST_WEIGHT), math.log(MOST_WEIGHT))


def tilted_shift(spread: Tensor, slope: Tensor, curvature: Tensor) -> Tensor:
    """Return how far a Gaussian's mean moves, if it is multiplied by exp(a concave parabola)."""
    shift = spread * slope / (1 + spread.square() * curvature.clamp(min=0))
    return spread * shift.clamp(-MOST_SHIFT, MOST_SHIFT)


def parabola_terms(residual: Tensor) -> Tensor:
    """Return what a parabola's height, slopes and curvatures multiply, at these residuals."""
    return torch.cat([torch.ones_like(residual[..., :1]), residual, residual.square() / -2], -1)


def agreed_mean(by_shard: Tensor) -> Tensor:
    """Return the mean over the first axis, shrunk towards 0 as far as the shards disagree.

    Each shard has other people, so their spread measures what is noise. One alone is believed.
    """
    mean, shards = by_shard.mean(0), len(by_shard)
    if shards == 1:
        return mean
    noise = STANDARD_ERRORS**2 * (by_shard - mean).square().sum(0) / (shards * (shards - 1))
    return torch.where(mean.square() > noise, mean - noise / mean, 0.0)


def possible_values(lowest: float, highest: float, gamma: float, steps: int) -> tuple[float, float]:
    """Return the range of discounted sums of rewards between `lowest` and `highest`.

    Without a discount, it is that of `steps` of them.
    """
    horizon = 1 / (1 - gamma) if gamma < 1 else steps
    return min(lowest, 0) * horizon, max(highest, 0) * horizon
