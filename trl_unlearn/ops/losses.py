"""Losses, their slopes and gradient clipping, each member's from its own rows alone."""

import functools
from typing import Literal

import torch
from torch import Tensor

from trl_unlearn.ops.bellman import on_action

LossKind = Literal["huber", "mse"]


@functools.lru_cache(maxsize=256)
def _constant(value: float) -> Tensor:
    """Torch would make a tensor of a number at each use, which takes longer than a small sum."""
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=torch.float32)


def regression(
    prediction: Tensor, label: Tensor, kind: LossKind, weight: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the slope of a member's mean loss at each prediction."""
    error, share = prediction - label, _constant(1 / prediction.shape[-1])
    if kind == "huber":
        slope = error.clamp(-1, 1)
        losses = error.sub_(slope, alpha=0.5).mul_(slope)
    else:
        slope, losses = error + error, error * error
    if weight is None:
        return losses, slope.mul_(share)
    return losses.mul_(weight), slope.mul_(weight * share)


def conservative_gradient(q_values: Tensor, action: Tensor, strength: float) -> Tensor:
    """Of how far a soft maximum of Q stands above the logged action's (Kumar et al., 2020)."""
    logged = on_action(torch.ones_like(q_values[..., 0]), action, q_values.shape[-1])
    return (q_values.softmax(-1) - logged) * (strength / action.shape[-1])


def clipping_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What to multiply a gradient by so that its norm is at most `max_norm`."""
    return (norm + _constant(1e-6)).reciprocal_().mul_(_constant(max_norm)).clamp_(max=1.0)
