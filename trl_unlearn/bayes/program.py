"""The model and its guide as Pyro programs."""

import pyro
import torch
from pyro import distributions, poutine
from pyro.infer import Trace_ELBO
from torch import Tensor

from trl_unlearn.bayes.design import FLOATS_PER_PASS, Design, DesignRows
from trl_unlearn.bayes.guides import Guide
from trl_unlearn.ops.quadrature import normal_nodes


def latent_values(rows: DesignRows, weights: Tensor) -> Tensor:
    """Map weights `[draws, size]` to the rows' latent values `[draws, n, outputs]`."""
    return (torch.unflatten(weights, -1, (-1, rows.features.shape[1])) @ rows.features.T).mT


def _around(rows: DesignRows, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return quadrature nodes `[draws, nodes, n, outputs]` over the residual, and their weights."""
    latent = latent_values(rows, weights)[:, None]
    if rows.residual is None:
        return latent, latent.new_ones(1, 1)
    points, shares = normal_nodes(latent.shape[-1], "coarse", latent.device)
    return latent + points[:, None] * rows.residual.sqrt()[:, None], shares[:, None]


def model(design: Design, draws: int, repeats: float) -> None:
    """Sample standard normal weights, and observe the rows, each standing for `repeats` rows."""
    prior = distributions.Normal(design.inputs.new_zeros(design.size), 1, validate_args=False)
    with pyro.plate("draws", draws, dim=-3):
        weights = pyro.sample("weights", prior.to_event(1))[:, 0, 0]
        for number, rows in enumerate(design.passes()):
            latent, shares = _around(rows, weights)
            with (
                pyro.plate(f"nodes_{number}", len(shares), dim=-2),
                pyro.plate(f"rows_{number}", len(rows.targets), dim=-1),
                poutine.scale(scale=repeats * shares),
            ):
                target = design.likelihood.distribution(latent)
                pyro.sample(f"targets_{number}", target, obs=rows.targets)


def elbo(
    design: Design, guide: Guide, noise: Tensor, repeats: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return a differentiable estimate of the ELBO, and the weights that were drawn for it."""
    weights, density = guide.draw(noise)

    def drawn(_design: Design, draws: int, _repeats: float) -> None:
        with pyro.plate("draws", draws, dim=-3):
            point = distributions.Delta(
                weights[:, None, None], density[:, None, None], event_dim=1, validate_args=False
            )
            pyro.sample("weights", point)

    loss = Trace_ELBO(max_plate_nesting=3).differentiable_loss(
        model, drawn, design, len(noise), repeats
    )
    return -loss / len(noise), weights


def log_likelihood(design: Design, weights: Tensor) -> Tensor:
    """Return the log likelihood of all the rows, for each of the weights `[draws, size]`."""
    total = weights.new_zeros(len(weights))
    for many in design.passes():
        for rows in many.split(FLOATS_PER_PASS // (4 * len(weights) * design.likelihood.outputs)):
            latent, shares = _around(rows, weights)
            each = design.likelihood.distribution(latent).log_prob(rows.targets)
            total = total + (each * shares).sum((1, 2))
    return total
