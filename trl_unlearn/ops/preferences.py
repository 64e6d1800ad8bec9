"""Bradley-Terry losses. A margin is the chosen response's reward less the rejected one's."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def preference_loss(margin: Tensor) -> Tensor:
    return -logsigmoid(margin)


def soft_label_loss(margin: Tensor, flip: float) -> Tensor:
    """Return an unbiased but unbounded estimate of the loss, from labels flipped at rate `flip`."""
    return ((1 - flip) * preference_loss(margin) - flip * preference_loss(-margin)) / (1 - 2 * flip)


def flipped_label_loss(margin: Tensor, flip: float) -> Tensor:
    """Return flipped labels' negative log likelihood, with `soft_label_loss`'s gradient at 0."""
    if flip == 0:
        return preference_loss(margin)
    kept, turned = math.log1p(-flip) + logsigmoid(margin), math.log(flip) + logsigmoid(-margin)
    return -torch.logaddexp(kept, turned) / (1 - 2 * flip) ** 2


def accuracy(margin: Tensor) -> float:
    """Return the share of positive margins, counting a margin of 0 as half."""
    return float((margin.sign().double().mean() + 1) / 2)


def calibration_error(margin: Tensor, bins: int = 10) -> float:
    """Return the mean gap between a model's confidence and its accuracy, over bins of the first."""
    margin = margin.double().nan_to_num(0.0)
    confidence, is_right = margin.abs().sigmoid(), (margin.sign() + 1) / 2
    places = ((2 * confidence - 1) * bins).long().clamp(max=bins - 1)
    return float(places.bincount(confidence - is_right).abs().sum() / len(margin))
