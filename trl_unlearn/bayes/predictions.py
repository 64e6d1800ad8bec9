"""What a posterior predicts, and how far apart two predictions are."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trl_unlearn.bayes.design import FLOATS_PER_PASS, Design, DesignRows
from trl_unlearn.bayes.guides import Guide, Posterior
from trl_unlearn.bayes.likelihoods import Classes, Noise
from trl_unlearn.bayes.program import latent_values
from trl_unlearn.bayes.sites import latent_nodes, marginals
from trl_unlearn.ops.quadrature import even_draws

FLOW_DRAWS = 4096
TINY = 1e-300


class Prediction(NamedTuple):
    """Each class's probability and that one's spread over the posterior, both `[n, classes]`.

    For a number they are `[n]`: its mean, and its standard deviation with the noise.
    """

    mean: Tensor
    std: Tensor

    def divergences(self, other: "Prediction") -> Tensor:
        """Return KL(self || other) for each row."""
        if self.mean.dim() == 2:
            ours, theirs = self.mean.clamp(min=TINY), other.mean.clamp(min=TINY)
            return (ours * (ours.log() - theirs.log()) + (theirs - ours)).sum(1).clamp(min=0)
        logs = 2 * (self.std / other.std).log()
        return (logs.expm1() - logs + ((self.mean - other.mean) / other.std).square()) / 2


@torch.no_grad()
def predict(design: Design, posterior: Posterior, latent: bool = False) -> Prediction:
    """Return the predictive distribution or, with `latent`, the first latent value: a reward."""
    likelihood = design.likelihood
    is_number = latent or isinstance(likelihood, Noise)
    # Written in place: small results kept between large temporaries would fragment the heap.
    shape, done = (2, len(design), 1 if is_number else likelihood.outputs + 1), 0
    mean, variance = posterior.gaussian.mean.new_empty(shape)
    for values, weights in _latents(design, posterior, is_number):
        if isinstance(likelihood, Classes) and not latent:
            values = likelihood.probabilities(values)
        rows = slice(done, done := done + values.shape[1])
        mean[rows] = torch.tensordot(weights, values, 1)
        variance[rows] = torch.tensordot(weights, (values - mean[rows]).square(), 1)
    if isinstance(likelihood, Noise) and not latent:
        variance = variance + likelihood.scale.square()
    if is_number:
        return Prediction(mean[:, 0], variance[:, 0].sqrt())
    return Prediction(mean.clamp(0, 1), variance.sqrt())


def _latents(
    design: Design, posterior: Posterior, is_number: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield latent values `[nodes, n, outputs]` and their weights, for some rows at a time."""
    outputs = design.likelihood.outputs

    def parts(nodes: int) -> Iterator[DesignRows]:
        for many in design.passes(once=True):
            yield from many.split(FLOATS_PER_PASS // (nodes * outputs))

    if not posterior.flow:
        for rows in parts(5 if is_number else 1024):
            moments = marginals(posterior.gaussian, rows)
            yield latent_nodes(*moments, "coarse" if is_number else "fine")
        return
    noise = torch.from_numpy(even_draws(outputs + design.size, FLOW_DRAWS)).to(design.device)
    weights, _ = Guide(posterior).draw(noise[:, outputs:])
    for rows in parts(len(noise)):
        values = latent_values(rows, weights)
        if rows.residual is not None:
            values = values + noise[:, None, :outputs] * rows.residual.sqrt()[:, None]
        yield values, noise.new_full([len(noise)], 1 / len(noise))
