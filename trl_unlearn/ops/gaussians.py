"""Gaussians over a model's weights, whose prior is the standard normal."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

LinAlgError: type[Exception] = torch.linalg.LinAlgError  # type: ignore[attr-defined]


class Sites(NamedTuple):
    """Some rows' expected log likelihood, its gradient and negated Hessian, under a Gaussian."""

    value: float
    gradient: Tensor
    curvature: Tensor

    def times(self, factor: float) -> "Sites":
        return Sites(factor * self.value, factor * self.gradient, factor * self.curvature)


@dataclass(frozen=True)
class Gaussian:
    """A diagonal one has the variances `1 / diag(precision)`.

    It holds the whole precision all the same, since its mean moves along the correlations that it
    leaves out.
    """

    mean: Tensor
    precision: Tensor
    is_diagonal: bool = False

    @classmethod
    def prior(cls, size: int, device: torch.device, is_diagonal: bool = False) -> "Gaussian":
        identity = torch.eye(size, dtype=torch.float64, device=device)
        return cls(identity.new_zeros(size), identity, is_diagonal)

    @functools.cached_property
    def scale(self) -> Tensor:
        """The upper triangle `S` with the covariance `S @ S.T`."""
        if self.is_diagonal:
            return self.precision.diagonal().rsqrt().diag()
        factor = torch.linalg.cholesky(self.precision).T
        scale: Tensor = torch.linalg.solve_triangular(factor, identity_like(factor), upper=True)
        return scale


def identity_like(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def whiten(rows: Tensor, scale: Tensor) -> Tensor:
    """The rows `z` with `z @ scale.T == rows`, for an upper triangle."""
    whitened: Tensor = torch.linalg.solve_triangular(scale.T, rows, upper=False, left=False)
    return whitened


def divergence(first: Gaussian, second: Gaussian) -> float:
    """KL(first || second)."""
    both = torch.cat([first.scale, (first.mean - second.mean)[:, None]], 1)
    whitened = torch.linalg.solve_triangular(second.scale, both, upper=True)
    return float(_from_standard(whitened[:, -1], whitened[:, :-1]))


def prior_divergence(gaussian: Gaussian) -> float:
    return float(_from_standard(gaussian.mean, gaussian.scale))


def _from_standard(mean: Tensor, scale: Tensor) -> Tensor:
    """Term by term, so that a divergence near zero is not lost to rounding."""
    logs = 2 * scale.diagonal().log()
    return (mean.square().sum() + scale.triu(1).square().sum() + (logs.expm1() - logs).sum()) / 2


def _moved(gaussian: Gaussian, precision: Tensor, pull: Tensor) -> Gaussian:
    """Raises `LinAlgError` if the precision is not positive definite."""
    shift = torch.cholesky_solve(pull[:, None], torch.linalg.cholesky(precision))[:, 0]
    return replace(gaussian, mean=gaussian.mean + shift, precision=precision)


def natural_step(gaussian: Gaussian, sites: Sites, rate: float = 1.0) -> Gaussian:
    """Towards the prior times `sites`, in natural parameters."""
    aim = identity_like(sites.curvature) + sites.curvature
    precision = gaussian.precision.lerp(aim, rate) if rate < 1 else aim
    return _moved(gaussian, precision, rate * (sites.gradient - gaussian.mean))


def without_sites(gaussian: Gaussian, sites: Sites) -> Gaussian:
    """Divides the sites out. If the likelihood is Gaussian, that is exact."""
    return _moved(gaussian, gaussian.precision - sites.curvature, -sites.gradient)


def conjugate_gain(start: Gaussian, optimum: Gaussian) -> float:
    """How far the ELBO rises from `start`, where the likelihood is Gaussian."""
    exact = replace(optimum, is_diagonal=False)
    return divergence(start, exact) - divergence(optimum, exact)


def shares(gaussian: Gaussian, curvature: Tensor) -> tuple[Tensor, Tensor]:
    """The share of the precision that `curvature` makes up along each of its principal axes.

    Also the axes `A`, with `curvature = A @ diag(shares) @ A.T` and `precision = A @ A.T`.
    """
    scale = replace(gaussian, is_diagonal=False).scale
    values, vectors = torch.linalg.eigh(scale.T @ curvature @ scale)
    return values, gaussian.precision @ scale @ vectors


def at_least_prior(precision: Tensor) -> Tensor:
    """No rows with a concave log likelihood can leave the weights less certain than the prior."""
    values, vectors = torch.linalg.eigh(precision)
    lacking: Tensor = vectors * (1 - values).clamp(min=0) @ vectors.T
    return precision + lacking


def reset_to_prior(gaussian: Gaussian, weights: Tensor) -> Gaussian:
    """For those marked in `weights`, on which no row bears."""
    apart = weights[:, None] | weights
    precision = torch.where(apart, identity_like(gaussian.precision), gaussian.precision)
    return replace(gaussian, mean=gaussian.mean.masked_fill(weights, 0), precision=precision)
