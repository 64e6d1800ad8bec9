"""Computes sites: the expected gradient and curvature that rows add to a Gaussian posterior."""

import math

import torch
from torch import Tensor

from trl_unlearn.bayes.design import Design, DesignRows
from trl_unlearn.bayes.likelihoods import Likelihood, Noise
from trl_unlearn.ops.gaussians import Gaussian, Sites, identity_like
from trl_unlearn.ops.quadrature import Fineness, normal_nodes

# The derivative with respect to a variance does not exist at zero.
LEAST_VARIANCE = 1e-10


def marginals(gaussian: Gaussian, rows: DesignRows) -> tuple[Tensor, Tensor]:
    """Return each row's latent mean `[n, outputs]` and covariance `[n, outputs, outputs]`."""
    width = rows.features.shape[1]
    scale = gaussian.scale.reshape(-1, width, len(gaussian.mean))
    spread = (rows.features @ scale).transpose(0, 1)
    covariance = spread @ spread.mT
    own = LEAST_VARIANCE * (1 + covariance.diagonal(dim1=1, dim2=2).sum(1))
    own = own if rows.residual is None else own + rows.residual
    mean = rows.features @ gaussian.mean.view(-1, width).T
    return mean, covariance + own[:, None, None] * identity_like(covariance)


def latent_nodes(mean: Tensor, covariance: Tensor, fineness: Fineness) -> tuple[Tensor, Tensor]:
    """Return quadrature nodes `[nodes, n, outputs]` for those marginals, and their weights."""
    points, weights = normal_nodes(mean.shape[1], fineness, mean.device)
    if mean.shape[1] == 1:
        return mean + points[:, None] * covariance[:, 0].sqrt(), weights
    return mean + torch.einsum("nck,qk->qnc", torch.linalg.cholesky(covariance), points), weights


def expected_log_likelihood(
    likelihood: Likelihood, mean: Tensor, covariance: Tensor, targets: Tensor
) -> Tensor:
    is_quadratic = isinstance(likelihood, Noise)
    latent, weights = latent_nodes(mean, covariance, "coarse" if is_quadratic else "usual")
    total: Tensor = weights @ likelihood.distribution(latent).log_prob(targets).sum(1)
    return total


def row_gradient_norms(design: Design, gaussian: Gaussian) -> Tensor:
    """Return the norm of each row's expected gradient with respect to its latent values."""
    gradients = (
        _derivatives(design.likelihood, *marginals(gaussian, rows), rows.targets)[1]
        for rows in design.passes()
    )
    return torch.cat([each.norm(dim=1) for each in gradients])


def sites_of(
    design: Design,
    gaussian: Gaussian,
    seen: tuple[Design, Gaussian] | None = None,
    max_norms: Tensor | None = None,
) -> Sites:
    """Return the sum of the rows' sites. A row's gradient is clipped to its `max_norms`.

    `seen` is the same rows in another basis, with a posterior there that gives the marginals.
    """
    if isinstance(design.likelihood, Noise):
        return _conjugate_sites(design, design.likelihood, gaussian)
    outputs, width = design.likelihood.outputs, design.basis.width
    value, gradient = gaussian.mean.new_zeros(()), gaussian.mean.new_zeros(outputs, width)
    curvature = gaussian.mean.new_zeros(outputs, width, outputs, width)
    elsewhere = None if seen is None else _all_marginals(*seen)
    done = 0
    for rows in design.passes():
        here = moments = marginals(gaussian, rows)
        part = slice(done, done := done + len(rows.targets))
        if elsewhere is not None:
            moments = elsewhere[0][part], elsewhere[1][part]
        own, by_mean, row_curvature = _derivatives(design.likelihood, *moments, rows.targets)
        if max_norms is not None:
            share = (max_norms[part] / by_mean.norm(dim=1)).nan_to_num().clamp(max=1)[:, None]
            by_mean, row_curvature = share * by_mean, share[..., None] * row_curvature
        by_mean = by_mean + (row_curvature @ (moments[0] - here[0])[..., None])[..., 0]
        value += own
        gradient += by_mean.T @ rows.features
        weighted = row_curvature[..., None] * rows.features[:, None, None]
        curvature += torch.einsum("nd,ncke->cdke", rows.features, weighted)
    curvature = curvature.view(design.size, design.size)
    return Sites(float(value), gradient.flatten(), (curvature + curvature.T) / 2)


def _all_marginals(design: Design, gaussian: Gaussian) -> tuple[Tensor, Tensor]:
    means, covariances = zip(
        *(marginals(gaussian, rows) for rows in design.passes(once=True)), strict=True
    )
    return torch.cat(means), torch.cat(covariances)


@torch.enable_grad()
def _derivatives(
    likelihood: Likelihood, mean: Tensor, covariance: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Differentiate the quadrature itself, so that a step raises the value that is measured."""
    moments = mean.detach().requires_grad_(), covariance.detach().requires_grad_()
    value = expected_log_likelihood(likelihood, *moments, targets)
    by_mean, by_covariance = torch.autograd.grad(value, moments)
    return value.detach(), by_mean, -2 * by_covariance


def _conjugate_sites(design: Design, noise: Noise, gaussian: Gaussian) -> Sites:
    squares, gradient = gaussian.mean.new_zeros(()), torch.zeros_like(gaussian.mean)
    gram = torch.zeros_like(gaussian.precision)
    for features, residual, targets in design.passes(once=True):
        errors = targets - features @ gaussian.mean
        squares += errors.square().sum() + (0 if residual is None else residual.sum())
        gradient += errors @ features
        gram.addmm_(features.T, features)
    squares += (gram @ gaussian.scale * gaussian.scale).sum()
    variance = noise.scale.square()
    value = -(squares / variance + len(design) * (2 * math.pi * variance).log()) / 2
    return Sites(float(value), gradient / variance, gram / variance)
