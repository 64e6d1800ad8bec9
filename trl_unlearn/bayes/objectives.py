"""The two objectives of Nguyen, Low and Jaillet (2020), made fast for our own posteriors.

`trl_unlearn.nn` defines them for any Pyro model, and these are tested against it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.bayes.guides import Guide, Posterior, gaussian_with, mirrored_noise
from trl_unlearn.ops.gaussians import Gaussian, identity_like, whiten
from trl_unlearn.ops.quadrature import even_draws
from trl_unlearn.ops.schedules import cosine

LogLikelihood = Callable[[Tensor], Tensor]

STEPS = 200
DRAWS = 128
POOL = 16_384
AFFINE_LR, FLOW_LR = 0.05, 0.005


class ObjectiveResult(NamedTuple):
    """The unlearned posterior, and the objective's value at each step."""

    posterior: Posterior
    curve: list[float]


class Objectives:
    """Minimises either objective from `old`. The result takes the family of the Gaussian `near`."""

    def __init__(self, old: Posterior, near: Gaussian, rng: np.random.Generator) -> None:
        self._old, self._near, self._rng = old, near, rng
        self._fixed, mean = Guide(old).requires_grad_(False), old.gaussian.mean
        noise = torch.from_numpy(even_draws(len(mean), POOL)).to(mean.device)
        self.pool, self._density = self._fixed.draw(noise)
        # A Gaussian's peak is the image of zero. For a flow the highest draw may be nearer.
        centre = self._fixed.draw(torch.zeros_like(mean)[None])[1]
        self._peak = torch.cat([centre, self._density]).max()

    def log_lambda_for(self, mass: float) -> float:
        """Return the log of the lambda above which this share of the old posterior lies."""
        return float(self._density.quantile(1 - mass) - self._peak)

    def _adjusted(self, erased: Tensor, density: Tensor, log_lambda: float) -> Tensor:
        return erased.where(density > self._peak + log_lambda, 0)

    def eubo(self, erased: LogLikelihood, log_lambda: float) -> ObjectiveResult:
        """Minimise the expected adjusted log likelihood plus the KL to the old posterior."""

        def bound(guide: Guide) -> Tensor:
            weights, new = guide.draw(mirrored_noise(self._rng, DRAWS, self._near.mean))
            old = self._fixed.log_prob(weights)
            return (self._adjusted(erased(weights), old, log_lambda) + new - old).mean()

        return self._minimise(bound)

    def reverse_kl(self, erased_at_pool: Tensor, log_lambda: float) -> ObjectiveResult:
        """Maximise the density of the old draws, each weighted by one over its likelihood."""
        shares = (-self._adjusted(erased_at_pool, self._density, log_lambda)).softmax(0)
        if not self._old.flow:
            return self._match_moments(shares)
        chances = shares.cpu().numpy()

        def cross_entropy(guide: Guide) -> Tensor:
            drawn = torch.from_numpy(self._rng.choice(len(chances), 4 * DRAWS, p=chances))
            drawn = drawn.to(shares.device)
            return (self._density[drawn] - guide.log_prob(self.pool[drawn])).mean()

        return self._minimise(cross_entropy)

    def _match_moments(self, shares: Tensor) -> ObjectiveResult:
        """Return the weighted mean and covariance, which are the optimum for a Gaussian."""
        mean, old = shares @ self.pool, self._old.gaussian.scale
        apart = whiten(self.pool - mean, old)
        # One draw may have all the weight.
        covariance = apart.T * shares @ apart + 1e-9 * identity_like(old)
        scale = old @ torch.linalg.cholesky(covariance)
        new = Posterior(gaussian_with(mean, scale, self._near), {})
        density = Guide(new).requires_grad_(False).log_prob(self.pool)
        return ObjectiveResult(new, [0.0, float(shares @ (self._density - density))])

    @torch.enable_grad()
    def _minimise(self, objective: Callable[[Guide], Tensor]) -> ObjectiveResult:
        guide, curve = Guide(self._old), []
        affine = [guide.shift, guide.log_scale, guide.shear]
        adam = torch.optim.Adam(
            [{"params": affine}, {"params": list(guide.bends.parameters())}], foreach=True
        )
        for step in range(STEPS):
            for group, lr in zip(adam.param_groups, (AFFINE_LR, FLOW_LR), strict=True):
                group["lr"] = lr * cosine(step, STEPS)
            adam.zero_grad()
            (value := objective(guide)).backward()
            adam.step()
            curve.append(value.detach())
        return ObjectiveResult(guide.posterior(self._near), torch.stack(curve).tolist())
