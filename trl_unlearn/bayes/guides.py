"""Posteriors that gradients can move: a Gaussian, and a flow that bends its standard normal."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pyro import distributions
from pyro.distributions import transforms
from pyro.nn import DenseNN
from torch import Tensor, nn

from trl_unlearn.core.modules import initialising
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.gaussians import Gaussian, identity_like, whiten

BINS = 8
HIDDEN = 32


@dataclass(frozen=True)
class Posterior:
    """`flow` holds the weights of a `Guide` with `layers` couplings, and is empty without one."""

    gaussian: Gaussian
    flow: dict[str, Tensor]
    layers: int = 0

    def state(self) -> State:
        gaussian = self.gaussian
        return {
            "mean": gaussian.mean,
            "precision": gaussian.precision,
            "is_diagonal": gaussian.is_diagonal,
            "flow": self.flow,
            "layers": self.layers,
        }

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> "Posterior":
        mean, precision = (state[name].to(device, copy=True) for name in ("mean", "precision"))
        flow = {name: each.to(device, copy=True) for name, each in state["flow"].items()}
        return cls(Gaussian(mean, precision, state["is_diagonal"]), flow, state["layers"])


class Guide(nn.Module):
    """Noise goes through a spline and couplings if it has `layers`, a free affine map, and then
    the posterior's Gaussian. New parts start as the identity, so it starts as that posterior.
    """

    def __init__(self, posterior: Posterior, seed: int = 0) -> None:
        super().__init__()
        self._gaussian, self._layers = posterior.gaussian, posterior.layers
        size = len(self._gaussian.mean)
        self.shift, self.log_scale = (nn.Parameter(torch.zeros(size)) for _ in range(2))
        self.shear = nn.Parameter(torch.zeros(size, size), not self._gaussian.is_diagonal)
        with initialising(seed, "flow"):
            self.bends = nn.ModuleList(_bends(size, self._layers) if self._layers else [])
        self.to(self._gaussian.mean)
        if self._layers:
            _straighten(self.bends[0])
        if posterior.flow:
            copy_into(self.state_dict(), posterior.flow)

    def _triangle(self) -> Tensor:
        # Adam moves every entry alike, and a row of them should move about as far as one shift.
        return self.log_scale.exp().diag() + self.shear.triu(1) / math.sqrt(len(self.shift))

    def _transforms(self) -> list[Any]:
        reverse = transforms.Permute(
            torch.arange(len(self.shift), device=self.shift.device).flip(0)
        )
        bends: list[Any] = list(self.bends)
        for bend in bends:
            bend.clear_cache()  # It would answer for the weights before the last update.
        return [step for bend in bends for step in (bend, reverse)]

    def _log_volume(self) -> Tensor:
        return self.log_scale.sum() + self._gaussian.scale.diagonal().log().sum()

    def draw(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Weights for standard normal `noise`, `[draws, size]`, and their log density."""
        density = _standard(noise).log_prob(noise) - self._log_volume()
        for step in self._transforms():
            after = step(noise)
            change = step.log_abs_det_jacobian(noise, after)
            noise, density = after, density - (change if step.domain.event_dim else change.sum(-1))
        whitened = self.shift + noise @ self._triangle().T
        return self._gaussian.mean + whitened @ self._gaussian.scale.T, density

    def log_prob(self, weights: Tensor) -> Tensor:
        # Pyro's own affine transform would copy its matrix for each draw.
        whitened = whiten(weights - self._gaussian.mean, self._gaussian.scale)
        bent = distributions.TransformedDistribution(
            _standard(weights), self._transforms(), validate_args=False
        )
        density: Tensor = bent.log_prob(whiten(whitened - self.shift, self._triangle()))
        return density - self._log_volume()

    def bent(self) -> Posterior:
        """A flow as it stands."""
        weights = {name: each.detach().clone() for name, each in self.state_dict().items()}
        return Posterior(self._gaussian, weights, self._layers)

    @torch.no_grad()
    def posterior(self, near: Gaussian) -> Posterior:
        """The same distribution, written so that the Gaussian which it started from is gone.

        `near` gives what it does not fix: a flow's Gaussian, or a diagonal one's correlations.
        """
        mean = self._gaussian.mean + self._gaussian.scale @ self.shift
        scale = self._gaussian.scale @ self._triangle()
        if not self._layers:
            return Posterior(gaussian_with(mean, scale, near), {})
        triangle = whiten(scale.T, near.scale).T
        affine = {
            "shift": whiten((mean - near.mean)[None], near.scale)[0],
            "log_scale": triangle.diagonal().log(),
            "shear": triangle.triu(1) * math.sqrt(len(mean)),
        }
        return Posterior(near, self.bent().flow | affine, self._layers)


def gaussian_with(mean: Tensor, scale: Tensor, near: Gaussian) -> Gaussian:
    """Of `near`'s family, with the covariance `scale @ scale.T` or that one's diagonal."""
    if near.is_diagonal:
        ratio = near.scale.diagonal() / scale.norm(dim=1)
        return replace(near, mean=mean, precision=near.precision * ratio * ratio[:, None])
    factor = torch.linalg.solve(scale, identity_like(scale))
    return replace(near, mean=mean, precision=factor.T @ factor)


def mirrored_noise(rng: np.random.Generator, draws: int, like: Tensor) -> Tensor:
    """In opposite pairs, which cancels most of a gradient's noise."""
    half = torch.from_numpy(rng.standard_normal((draws // 2, len(like)))).to(like.device)
    return torch.cat([half, -half])


def _standard(like: Tensor) -> Any:
    return distributions.Normal(like.new_zeros(like.shape[-1]), 1, validate_args=False).to_event(1)


def _bends(size: int, layers: int) -> list[Any]:
    """Couplings score any point as quickly as they draw one, which autoregressive flows do not."""
    bends = [transforms.Spline(size, count_bins=BINS, bound=4.0, order="quadratic")]
    for _ in range(layers if size > 1 else 0):
        first = size // 2
        network = DenseNN(first, [HIDDEN], [size - first] * 2, nn.Tanh())
        for weight in network.layers[-1].parameters():
            nn.init.zeros_(weight)
        bends.append(transforms.AffineCoupling(first, network))
    return bends


@torch.no_grad()
def _straighten(spline: Any) -> None:
    spline.unnormalized_widths.zero_()
    spline.unnormalized_heights.zero_()
    spline.unnormalized_derivatives.fill_(math.log(math.expm1(1 - 1e-3)))  # Pyro adds 1e-3.
