"""Takes erased rows' sites out of a Gaussian posterior, without the remaining rows."""

import math
from dataclasses import replace

from torch import Tensor

from trl_unlearn.bayes.design import Design
from trl_unlearn.bayes.sites import marginals, sites_of
from trl_unlearn.ops.gaussians import (
    Gaussian,
    LinAlgError,
    Sites,
    at_least_prior,
    conjugate_gain,
    shares,
    without_sites,
)

# With less than this left in some direction, rounding has taken half of the digits.
LEAST_LEFT = 1e-8
# The mean square of a logit's error at which the sites are trusted least.
WIDE = 0.25
CAUTIOUS_SHARE, CAUTIOUS_WIDENING = 0.4, 0.5


class CollapseError(Exception):
    """The result would be worse than doing nothing, or cannot be trusted to be better."""


def subtract(gaussian: Gaussian, elbo: float, erased: Design) -> tuple[Gaussian, float]:
    """Take rows out exactly, under a Gaussian likelihood. Also return the other rows' ELBO."""
    sites = sites_of(erased, gaussian)
    try:
        new = without_sites(gaussian, sites)
        # The trace bounds the largest ratio of the old precision to the new.
        scale = replace(new, is_diagonal=False).scale
        is_sound = float((gaussian.precision @ scale * scale).sum()) < 1 / LEAST_LEFT
    except LinAlgError:
        is_sound = False
    gradient_norm = float((sites.gradient @ gaussian.scale).norm())
    if not (is_sound and gradient_norm < 1 / LEAST_LEFT):
        raise CollapseError(
            "these rows outweigh all the others so far that subtraction would leave only rounding"
        )
    return new, elbo - sites.value + conjugate_gain(gaussian, new)


def remove_sites(gaussian: Gaussian, erased: Design, max_norms: Tensor | None = None) -> Gaussian:
    """Take out the rows' sites, with a damped step where the plain one would overshoot.

    Plain removal assumes that their sites do not change as the posterior moves and widens. That
    holds while logits are known well and move little. Otherwise those rows push back, and the plain
    step overshoots. So no direction is then credited with more than `CAUTIOUS_SHARE` of the
    precision when the mean moves, and only `CAUTIOUS_WIDENING` of the curvature is taken out.
    """
    try:
        new = _held_back(gaussian, erased, max_norms)
        if math.isfinite(float(new.mean.sum() + new.scale.sum())):
            return new
    except LinAlgError:
        pass
    raise CollapseError("without these rows' sites, what is left is not a Gaussian")


def _held_back(gaussian: Gaussian, erased: Design, max_norms: Tensor | None) -> Gaussian:
    sites = sites_of(erased, gaussian, max_norms=max_norms)
    parts, axes = shares(gaussian, sites.curvature)

    def capped(most: float) -> Sites:
        return sites._replace(curvature=axes * parts.clamp(0, most) @ axes.T)

    plain = without_sites(gaussian, capped(0.99))
    caution = min(1.0, _logit_error(gaussian, plain, erased) / WIDE)
    mean = without_sites(gaussian, capped(0.99 - (0.99 - CAUTIOUS_SHARE) * caution)).mean
    widening = 1 - (1 - CAUTIOUS_WIDENING) * caution
    precision = at_least_prior(gaussian.precision - widening * capped(0.99).curvature)
    return replace(gaussian, mean=mean, precision=(precision + precision.T) / 2)


def _logit_error(old: Gaussian, new: Gaussian, erased: Design) -> float:
    """Return the mean square by which the new latent values differ from the old mean's."""
    total, whole = old.mean.new_zeros(()), replace(new, mean=new.mean - old.mean, is_diagonal=False)
    for rows in erased.passes():
        mean, covariance = marginals(whole, rows._replace(residual=None))
        total += mean.square().sum() + covariance.diagonal(dim1=1, dim2=2).sum()
    return float(total) / len(erased)
