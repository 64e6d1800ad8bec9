"""Variational families: a Gaussian, and a normalising flow on top of one."""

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
    """A Gaussian, and the weights `flow` of a `Guide` with `layers` couplings, if it has one."""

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
    """A trainable distribution over the weights, which starts as `posterior`.

    Noise goes through any spline and couplings (`bends`), a free affine map, and then the Gaussian.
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
        order = torch.arange(len(self.shift), device=self.shift.device)
        reverse = transforms.Permute(order.flip(0))
        bends: list[Any] = list(self.bends)
        for bend in bends:
            bend.clear_cache()  # It would answer for the weights before the last update.
        return [step for bend in bends for step in (bend, reverse)]

    def _log_volume(self) -> Tensor:
        return self.log_scale.sum() + self._gaussian.scale.diagonal().log().sum()

    def draw(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Map standard normal `noise`, `[draws, size]`, to weights and their log density."""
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
        snapshot = distributions.TransformedDistribution(
            _standard(weights), self._transforms(), validate_args=False
        )
        density: Tensor = snapshot.log_prob(whiten(whitened - self.shift, self._triangle()))
        return density - self._log_volume()

    def snapshot(self) -> Posterior:
        """Return a copy of the flow as it stands."""
        weights = {name: each.detach().clone() for name, each in self.state_dict().items()}
        return Posterior(self._gaussian, weights, self._layers)

    @torch.no_grad()
    def posterior(self, near: Gaussian) -> Posterior:
        """Return the same distribution, with no trace of the Gaussian that it started from.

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
        return Posterior(near, self.snapshot().flow | affine, self._layers)


def gaussian_with(mean: Tensor, scale: Tensor, near: Gaussian) -> Gaussian:
    """Return a Gaussian of `near`'s family, with covariance `scale @ scale.T` or its diagonal."""
    if near.is_diagonal:
        ratio = near.scale.diagonal() / scale.norm(dim=1)
        return replace(near, mean=mean, precision=near.precision * ratio * ratio[:, None])
    factor = torch.linalg.solve(scale, identity_like(scale))
    return replace(near, mean=mean, precision=factor.T @ factor)


def mirrored_noise(rng: np.random.Generator, draws: int, like: Tensor) -> Tensor:
    """Draw standard normals in antithetic pairs, which cancels most of a gradient's noise."""
    half = torch.from_numpy(rng.standard_normal((draws // 2, len(like)))).to(like.device)
    return torch.cat([half, -half])


def _standard(like: Tensor) -> Any:
    return distributions.Normal(like.new_zeros(like.shape[-1]), 1, validate_args=False).to_event(1)


def _bends(size: int, layers: int) -> list[Any]:
    """Build a spline and couplings, which unlike autoregressive flows score any point quickly."""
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
    """Make a spline the identity."""
    spline.unnormalized_widths.zero_()
    spline.unnormalized_heights.zero_()
    spline.unnormalized_derivatives.fill_(math.log(math.expm1(1 - 1e-3)))  # Pyro adds 1e-3.
