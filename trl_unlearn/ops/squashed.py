"""SAC's policy: a Gaussian, squashed into (-1, 1) by tanh, and scaled to the actions' bounds."""

import math
from typing import Any

import torch
from torch import Tensor

LEAST_LOG_STD, MOST_LOG_STD = -20.0, 2.0
# A bound as large as this stands for none, as float32's largest often does.
NO_BOUND = 1e30


def normal_log_density(noise: Tensor) -> Tensor:
    """Return the standard normal's log density, summed over the last axis."""
    return -0.5 * (noise.square() + math.log(2 * math.pi)).sum(-1)


def log_stretch(log_std: Any, unsquashed: Any, action: Any, xp: Any = torch) -> Any:
    """Return log |d action / d noise|, where `action = tanh(unsquashed)`, summed over its entries.

    log(1 - tanh(u)^2) is 2 log(1 + |tanh u|) - 2 |u|, which stays finite where tanh rounds to 1.
    It takes tensors, or arrays with `xp=numpy`.
    """
    return (log_std + 2 * (xp.log1p(abs(action)) - abs(unsquashed))).sum(-1)


def to_unit_range(action: Tensor, centre: Tensor, reach: Tensor) -> Tensor:
    """Undo `centre + reach * action`. An entry that has only one value becomes 0."""
    return ((action - centre) / reach.where(reach > 0, torch.inf)).clamp(-1, 1)
