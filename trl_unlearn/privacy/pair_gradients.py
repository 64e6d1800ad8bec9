"""What an estimator needs of a model and its pairs, and that for a linear reward."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.losses import clipping_factor
from trl_unlearn.privacy.labels import Labels, PairLoss
from trl_unlearn.privacy.mechanisms import (
    as_float64,
    clipped_sum,
    row_products,
    weighted_sum,
)
from trl_unlearn.privacy.units import PrivacyUnits

# Item numbers to one batch of a network's input.
Take = Callable[[Array], Tensor]


class Comparisons(Protocol):
    """A reward model together with the pairs that it trains on."""

    weights: list[nn.Parameter]
    pairs_per_pass: int

    def margins(self, rows: Array, signs: Tensor | None = None) -> Tensor:
        """Return chosen less rejected, rounded as if the pairs with a sign of -1 were swapped.

        Under randomised response, even the rounding may depend on the flipped labels alone.
        """

    def sum_of_clipped(
        self, rows: Array, labels: Labels, units: PrivacyUnits, clip: float
    ) -> Tensor:
        """Sum the units' gradients, flat and in float64. Each is its pairs' mean, cut to `clip`."""


def passes(rows: Array, size: int) -> Iterator[Array]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def margin_gradients(loss: PairLoss, margins: Tensor) -> Tensor:
    margins = margins.detach().requires_grad_()
    return torch.autograd.grad(loss(margins).sum(), margins)[0]


def differences(features: Tensor, chosen: Array, rejected: Array) -> Tensor:
    """Return chosen less rejected, with 0 for what is not finite and would spoil every sum."""
    first, second = (torch.from_numpy(each).to(features.device) for each in (chosen, rejected))
    return features[first].sub_(features[second]).nan_to_num_(0.0, 0.0, 0.0)


class LinearComparisons:
    """Pairs under a linear reward, whose gradient is a multiple of their features' difference."""

    def __init__(self, head: nn.Linear, differences: Tensor) -> None:
        self.differences = differences
        # A view: training it trains the head.
        self.weights = [nn.Parameter(head.weight.detach()[0])]
        self.pairs_per_pass = len(differences)
        self._norms = torch.linalg.vector_norm(differences, dim=1)

    def _on_device(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.differences.device)

    def _source(self, rows: Array) -> tuple[Tensor, Array]:
        """Return differences and the places of `rows` in them. Only a few rows are worth a copy."""
        if 4 * len(rows) > len(self.differences):
            return self.differences, rows
        return self.differences[self._on_device(rows)], np.arange(len(rows))

    def margins(self, rows: Array, signs: Tensor | None = None) -> Tensor:
        source, places = self._source(rows)  # A swap negates a difference, which is exact.
        return (source @ self.weights[0])[self._on_device(places)]

    def sum_of_clipped(
        self, rows: Array, labels: Labels, units: PrivacyUnits, clip: float
    ) -> Tensor:
        source, places = self._source(rows)
        margins = row_products(source, self.weights[0].detach())
        picked = torch.from_numpy(places).to(margins.device)
        factors = margin_gradients(labels.loss_on(rows), margins[picked]).nan_to_num(0.0)
        if units.are_pairs:
            norms = factors.abs() * as_float64(self._norms[self._on_device(rows)])
            factors *= clipping_factor(norms, clip).nan_to_num(0.0)
            return weighted_sum(torch.zeros_like(margins).index_copy_(0, picked, factors), source)
        starts = self._on_device(np.unique(units.owners[rows], return_index=True)[1])
        shares = factors.float().to(source.device) * self._on_device(units.shares[rows])
        by_unit = functional.embedding_bag(
            self._on_device(places), source, starts, mode="sum", per_sample_weights=shares
        )
        return clipped_sum(by_unit, clip)
