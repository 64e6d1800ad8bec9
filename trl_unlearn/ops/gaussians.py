"""Gaussian posteriors over a model's weights, under a standard normal prior."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

LinAlgError: type[Exception] = torch.linalg.LinAlgError  # type: ignore[attr-defined]


class Sites(NamedTuple):
    """Some rows' expected log likelihood under a Gaussian, its gradient and negated Hessian."""

    value: float
    gradient: Tensor
    curvature: Tensor

    def times(self, factor: float) -> "Sites":
        return Sites(factor * self.value, factor * self.gradient, factor * self.curvature)


@dataclass(frozen=True)
class Gaussian:
    """A Gaussian by its mean and precision. With `is_diagonal`, variances are 1 / diag(precision).

    Even a diagonal one keeps the full precision, which preconditions the updates of its mean.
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
        """The upper triangular `S` for which the covariance is `S @ S.T`."""
        if self.is_diagonal:
            return self.precision.diagonal().rsqrt().diag()
        factor = torch.linalg.cholesky(self.precision).T
        scale: Tensor = torch.linalg.solve_triangular(factor, identity_like(factor), upper=True)
        return scale


def identity_like(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def whiten(rows: Tensor, scale: Tensor) -> Tensor:
    """Solve `z @ scale.T == rows` for `z`, where `scale` is upper triangular."""
    whitened: Tensor = torch.linalg.solve_triangular(scale.T, rows, upper=False, left=False)
    return whitened


def divergence(first: Gaussian, second: Gaussian) -> float:
    """Return KL(first || second)."""
    both = torch.cat([first.scale, (first.mean - second.mean)[:, None]], 1)
    whitened = torch.linalg.solve_triangular(second.scale, both, upper=True)
    return float(_from_standard(whitened[:, -1], whitened[:, :-1]))


def prior_divergence(gaussian: Gaussian) -> float:
    return float(_from_standard(gaussian.mean, gaussian.scale))


def _from_standard(mean: Tensor, scale: Tensor) -> Tensor:
    """Return the KL to the standard normal, summed so that a tiny one is not lost to rounding."""
    logs = 2 * scale.diagonal().log()
    return (mean.square().sum() + scale.triu(1).square().sum() + (logs.expm1() - logs).sum()) / 2


def _moved(gaussian: Gaussian, precision: Tensor, gradient: Tensor) -> Gaussian:
    """Take a Newton step under a new precision. Raise `LinAlgError` if that is not positive."""
    shift = torch.cholesky_solve(gradient[:, None], torch.linalg.cholesky(precision))[:, 0]
    return replace(gaussian, mean=gaussian.mean + shift, precision=precision)


def natural_step(gaussian: Gaussian, sites: Sites, rate: float = 1.0) -> Gaussian:
    """Take a natural-gradient step towards the product of the prior and `sites`."""
    target = identity_like(sites.curvature) + sites.curvature
    precision = gaussian.precision.lerp(target, rate) if rate < 1 else target
    return _moved(gaussian, precision, rate * (sites.gradient - gaussian.mean))


def without_sites(gaussian: Gaussian, sites: Sites) -> Gaussian:
    """Divide `sites` out of the posterior, which is exact if the likelihood is Gaussian."""
    return _moved(gaussian, gaussian.precision - sites.curvature, -sites.gradient)


def conjugate_gain(start: Gaussian, optimum: Gaussian) -> float:
    """Return how far the ELBO rises from `start` to `optimum`, under a Gaussian likelihood."""
    exact = replace(optimum, is_diagonal=False)
    return divergence(start, exact) - divergence(optimum, exact)


def shares(gaussian: Gaussian, curvature: Tensor) -> tuple[Tensor, Tensor]:
    """Return the share of the precision that is due to `curvature` along each axis, and the axes.

    For the axes `A`, `curvature = A @ diag(shares) @ A.T` and `precision = A @ A.T`.
    """
    scale = replace(gaussian, is_diagonal=False).scale
    values, vectors = torch.linalg.eigh(scale.T @ curvature @ scale)
    return values, gaussian.precision @ scale @ vectors


def at_least_prior(precision: Tensor) -> Tensor:
    """Raise the eigenvalues to at least the prior's 1, as any log-concave likelihood would."""
    values, vectors = torch.linalg.eigh(precision)
    lacking: Tensor = vectors * (1 - values).clamp(min=0) @ vectors.T
    return precision + lacking


def reset_to_prior(gaussian: Gaussian, weights: Tensor) -> Gaussian:
    """Reset to the prior the weights in a boolean mask, on which no remaining row depends."""
    apart = weights[:, None] | weights
    precision = torch.where(apart, identity_like(gaussian.precision), gaussian.precision)
    return replace(gaussian, mean=gaussian.mean.masked_fill(weights, 0), precision=precision)
