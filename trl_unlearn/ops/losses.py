"""Losses, their gradients and gradient clipping, each member's from its own rows alone."""

import functools
from typing import Literal

import torch
from torch import Tensor

from trl_unlearn.ops.bellman import among_legal, on_action

LossKind = Literal["huber", "mse"]


@functools.lru_cache(maxsize=256)
def _constant(value: float) -> Tensor:
    """Return a cached scalar tensor: making one at each use takes longer than a small sum."""
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=torch.float32)


def regression(
    prediction: Tensor, target: Tensor, kind: LossKind, weight: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and the gradient of a member's mean loss at each prediction."""
    gradient = error = prediction - target
    if kind == "huber":
        gradient, share = error.clamp(-1, 1), _constant(1 / prediction.shape[-1])
        losses = error.sub_(gradient, alpha=0.5).mul_(gradient)
    else:
        losses, share = error * error, _constant(2 / prediction.shape[-1])
    if weight is None:
        return losses, gradient.mul_(share)
    return losses.mul_(weight), gradient.mul_(weight * share)


def conservative_gradient(
    q_values: Tensor, action: Tensor, strength: float, legal: Tensor | None = None
) -> Tensor:
    """Return the gradient of CQL's penalty, mean(logsumexp Q - Q(a)) (Kumar et al., 2020).

    The sum is over the `legal` actions and the logged one, without which it would have no minimum.
    """
    logged = on_action(torch.ones_like(q_values[..., 0]), action, q_values.shape[-1])
    compared = among_legal(q_values, None if legal is None else legal | logged.bool())
    return (compared.softmax(-1) - logged) * (strength / action.shape[-1])


def clipping_factor(norm: Tensor, max_norm: float) -> Tensor:
    """Return the factor that brings a gradient's norm down to at most `max_norm`."""
    return (norm + _constant(1e-6)).reciprocal_().mul_(_constant(max_norm)).clamp_(max=1.0)
