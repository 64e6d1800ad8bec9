"""Randomised response on the labels of pairs, and the loss that allows for it."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.preferences import flipped_label_loss, soft_label_loss

# Margins to losses, entry by entry, so that no pair's gradient depends on another pair.
PairLoss = Callable[[Tensor], Tensor]


class Labels:
    """Each pair's label as a sign on its margin, which is flipped with the chance `flip`.

    `signs` is drawn once and kept in the checkpoint: a second draw would spend epsilon again.
    """

    def __init__(self, pairs: int, flip: float, soft: bool, rng: np.random.Generator) -> None:
        self.signs = torch.from_numpy(np.where(rng.random(pairs) < flip, -1, 1).astype(np.int8))
        self._loss = functools.partial(soft_label_loss if soft else flipped_label_loss, flip=flip)

    def loss_on(self, rows: Array | slice) -> PairLoss:
        signs = self.signs[rows]
        return lambda margins: self._loss(margins * signs.to(margins.device))
