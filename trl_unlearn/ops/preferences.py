"""Bradley-Terry losses. A margin is the chosen response's reward less the rejected one's."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def preference_loss(margin: Tensor) -> Tensor:
    return -logsigmoid(margin)


def soft_label_loss(margin: Tensor, flip: float) -> Tensor:
    """For labels flipped with chance `flip`: unbiased for the true ones' loss, but unbounded."""
    return ((1 - flip) * preference_loss(margin) - flip * preference_loss(-margin)) / (1 - 2 * flip)


def flipped_label_loss(margin: Tensor, flip: float) -> Tensor:
    """The likelihood of such labels, scaled to the slope that `soft_label_loss` has at 0."""
    if flip == 0:
        return preference_loss(margin)
    kept, turned = math.log1p(-flip) + logsigmoid(margin), math.log(flip) + logsigmoid(-margin)
    return -torch.logaddexp(kept, turned) / (1 - 2 * flip) ** 2


def accuracy(margin: Tensor) -> float:
    """A margin of 0 counts as half right."""
    return float((margin.sign().double().mean() + 1) / 2)
