"""The unlearning objectives of Nguyen, Low and Jaillet (2020), for your own Pyro model and guide.

Both move a fitted posterior q towards the posterior without the erased rows E, which is
proportional to q(θ) / p(E | θ), and neither reads the remaining rows. The tails of q are not to be
trusted, so the adjusted likelihood p_λ(E | θ) is p(E | θ) where q(θ) > λ max q, and 1 elsewhere.
"""

import functools
import logging
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from trl_unlearn.core.errors import UserError
from trl_unlearn.nn.checks import is_number, require_count
from trl_unlearn.nn.pyro_programs import Programs

logger = logging.getLogger(__name__)

# Below these, a loss warns that its threshold heeds too little, or that its pool is too thin.
LEAST_MASS, LEAST_EFFECTIVE_DRAWS = 0.5, 30


class _UnlearningLoss(nn.Module):
    """Holds the guide's parameters, a pool of draws from the old posterior, and the threshold."""

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        erased: tuple[Any, ...] | dict[str, Any],
        *,
        threshold: float,
        draws: int = 256,
        pool: int = 4096,
        sites: Collection[str] | None = None,
    ) -> None:
        """
        Args:
            model, guide: As given to `SVI`, with the guide fitted to all the rows. The guide is
                updated in place, and the loss keeps the old posterior, frozen.
            erased: The arguments with which the model observes the erased rows, and no others.
            threshold: λ, from 0 to below 1. The densities are those of the unconstrained space.
            draws: The draws behind each call's estimate.
            pool: The draws from the old posterior that are made once, at the start.
            sites: The names of the sites that observe the rows. None is all observed sites.
        """
        super().__init__()
        if not (is_number(threshold) and 0 <= threshold < 1):
            raise UserError(f"threshold must be from 0 to below 1, not {threshold!r}")
        require_count("draws", draws)
        require_count("pool", pool)
        self._programs, self._draws = Programs(model, guide, erased, sites), draws
        # Pyro's store holds plain tensors, which `register_parameter` would refuse.
        named: dict[str, Any] = {str(at): each for at, each in enumerate(self._programs.weights)}
        self._parameters.update(named)

        with torch.no_grad():
            self._pool = self._programs.sample(pool)
            self._pool_density = self._programs.log_density(self._pool)
            centre = self._programs.log_density(self._programs.centre(self._pool))
        peak = torch.cat([centre, self._pool_density]).max()
        self._cutoff = peak + (math.log(threshold) if threshold else -math.inf)
        if self.mass < LEAST_MASS:
            logger.warning(
                "only %.0f%% of the posterior is above the threshold, so little will be erased: "
                "threshold=%.1e would heed 90%% of it",
                100 * self.mass,
                math.exp(self._pool_density.float().quantile(0.1) - peak),
            )

    @property
    def mass(self) -> float:
        """The share of the old posterior that lies above the threshold."""
        return float((self._pool_density > self._cutoff).float().mean())

    def _adjusted(self, log_likelihood: Tensor, old_density: Tensor) -> Tensor:
        """Return log p_λ(E | θ). No gradient passes through the comparison."""
        return log_likelihood.where(old_density > self._cutoff, 0)


class EUBOLoss(_UnlearningLoss):
    """The evidence upper bound E_new[log p_λ(E | θ)] + KL(new || old), to be minimised.

    Call it with no arguments for a fresh estimate, and optimise its `parameters()`.
    """

    def forward(self) -> Tensor:
        programs = self._programs
        draws = programs.sample(self._draws)
        new, old = programs.log_density(draws), programs.old_log_density(draws)
        return (self._adjusted(programs.log_likelihood(draws), old) + new - old).mean()


class ReverseKLLoss(_UnlearningLoss):
    """KL(target || new) up to a constant, where the target is old / p_λ(E | θ), to be minimised.

    The target is the pool of old draws, each weighted by 1 / p_λ(E | θ). Call it with no arguments
    for a fresh estimate, and optimise its `parameters()`.
    """

    @functools.cached_property
    @torch.no_grad()
    def _importance(self) -> Tensor:
        log_likelihood = self._programs.log_likelihood(self._pool)
        importance = (-self._adjusted(log_likelihood, self._pool_density)).softmax(0)
        if (count := _effective_draws(importance)) < LEAST_EFFECTIVE_DRAWS:
            logger.warning(
                "only about %.0f of the pool's draws still count, and the guide may collapse onto "
                "them: raise pool or threshold, or use EUBOLoss",
                count,
            )
        return importance

    @property
    def effective_draws(self) -> float:
        """How many equal draws the weighted pool is worth. With few, the guide collapses."""
        return _effective_draws(self._importance)

    def forward(self) -> Tensor:
        picked = torch.multinomial(self._importance, self._draws, replacement=True)
        draws = {name: each[picked] for name, each in self._pool.items()}
        return (self._pool_density[picked] - self._programs.log_density(draws)).mean()


def _effective_draws(importance: Tensor) -> float:
    return float(1 / importance.square().sum())
