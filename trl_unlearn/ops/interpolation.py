"""Weights that interpolate a point from its neighbours, and a quick way to tell equal rows."""

import numpy as np
import torch

from trl_unlearn.core.interfaces import Array

NEWTON_STEPS, LONGEST_STEP = 5, 2.0
# How far the weights give in where no mix of the neighbours lands on the point.
RIDGE = 0.02


def distinct_rows(rows: Array) -> tuple[Array, Array]:
    """Return the first row of each kind, and each row's kind. Rows are told by a 64-bit hash."""
    keys = np.zeros(len(rows), np.uint64)
    for column in np.atleast_2d(rows.T):
        keys = (keys ^ (column.astype(float) + 0.0).view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(29)
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def interpolating_weights(offsets: Array, counts: Array) -> Array:
    """Return weights `[n, k]` for neighbours at `offsets` `[n, k, d]`, the nearest first.

    Each neighbour stands for `counts` rows. A kernel's weights are tilted until their mean is the
    point itself, as nearly as can be, or else every average would drift to where rows are dense.
    A neighbour that is the point takes all the weight.
    """
    apart, number = torch.from_numpy(offsets).float(), torch.from_numpy(counts).float()
    squares = apart.square().sum(-1)
    enough = (number.cumsum(1) < counts.shape[1] / 2).sum(1, keepdim=True)
    width = squares.gather(1, enough.clamp(max=counts.shape[1] - 1)).clamp(min=1e-30)
    logits, apart = number.log() - squares / width, (apart / width.sqrt()[..., None]).clamp(-30, 30)
    tilt, ridge = torch.zeros_like(apart[:, :1]), RIDGE * torch.eye(apart.shape[-1])
    for _ in range(NEWTON_STEPS):
        weights = (logits + (apart * tilt).sum(-1)).softmax(1)[:, None]
        centred = apart - (mean := weights @ apart)
        step = torch.linalg.solve(
            (centred.mT * weights) @ centred + ridge, (mean + RIDGE * tilt).mT
        )
        tilt -= step.mT / (step.norm(dim=1, keepdim=True) / LONGEST_STEP).clamp(min=1)
    weights = (logits + (apart * tilt).sum(-1)).softmax(1)
    exact = number * (squares == 0)
    return torch.where(squares[:, :1] == 0, exact / exact.sum(1, keepdim=True), weights).numpy()
