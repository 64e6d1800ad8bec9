"""Computes a reward model's margins on its training pairs, and the gradient of each pair."""

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.losses import clipping_factor
from trl_unlearn.privacy.from_opacus import GradSampleModule
from trl_unlearn.privacy.labels import Labels, PairLoss
from trl_unlearn.privacy.mechanisms import (
    as_float64,
    clipped_sum,
    row_products,
    sums_by_owner,
    weighted_sum,
)
from trl_unlearn.privacy.units import PrivacyUnits

# Item numbers to one batch of a network's input.
Take = Callable[[Array], Tensor]

# The most floats of per-response gradients that one pass may hold.
GRADIENT_FLOATS = 2**27
# Text pairs are sorted into passes of one padded length, this many passes' worth at a time.
PASSES_SORTED = 32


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


class NetworkComparisons:
    """Pairs under any network. Opacus gives each response's gradient, and a pair's two are added.

    `padded_lengths` has the length that `take` pads each pair to, were it alone. Only equal ones
    share a pass: some models read their padding, and one unit would then move others' gradients.
    """

    def __init__(
        self,
        scorer: nn.Module,
        take: Take,
        chosen: Array,
        rejected: Array,
        most_pairs: int,
        padded_lengths: Array | None = None,
    ) -> None:
        self._scorer, self._take, self._chosen, self._rejected = scorer, take, chosen, rejected
        self.weights = [weight for weight in scorer.parameters() if weight.requires_grad]
        self._floats = sum(weight.numel() for weight in self.weights)
        room = max(1, GRADIENT_FLOATS // (2 * self._floats))
        self.pairs_per_pass, self._padded_lengths = min(most_pairs, room), padded_lengths
        self._pairs_held = min(most_pairs * (1 if padded_lengths is None else PASSES_SORTED), room)

    def margins(self, rows: Array, signs: Tensor | None = None) -> Tensor:
        both = np.stack([self._chosen[rows], self._rejected[rows]])
        if signs is not None:
            both = np.where(signs.numpy() < 0, both[::-1], both)
        rewards: Tensor = self._scorer(self._take(both.ravel())).reshape(2, -1)
        margins = rewards[0] - rewards[1]
        return margins if signs is None else margins * signs.to(margins.device)

    def sum_of_clipped(
        self, rows: Array, labels: Labels, units: PrivacyUnits, clip: float
    ) -> Tensor:
        total = as_float64(self.weights[0].new_zeros(self._floats))

        def shares_of(part: Array) -> tuple[Tensor, Array]:
            shares = torch.from_numpy(units.shares[part, None]).to(self.weights[0].device)
            return self._gradients_by_length(part, labels).mul_(shares), units.owners[part]

        for by_unit in sums_by_owner(map(shares_of, passes(rows, self._pairs_held))):
            total += clipped_sum(by_unit, clip)
        return total

    def _gradients_by_length(self, rows: Array, labels: Labels) -> Tensor:
        if self._padded_lengths is None:
            return self.pair_gradients(rows, labels.loss_on(rows))
        lengths = self._padded_lengths[rows]
        gradients = self.weights[0].new_empty(len(rows), self._floats)
        for length in np.unique(lengths):
            for places in passes(np.flatnonzero(lengths == length), self.pairs_per_pass):
                found = self.pair_gradients(rows[places], labels.loss_on(rows[places]))
                gradients[torch.from_numpy(places).to(found.device)] = found
        return gradients

    def pair_gradients(self, rows: Array, loss: PairLoss) -> Tensor:
        """Return each pair's gradient, as `[rows, all weights]`."""
        hooks = self._hooks
        hooks.enable_hooks()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook is firing")
                loss(self.margins(rows)).sum().backward()
            return torch.cat([_by_pair(weight, len(rows)) for weight in self.weights], 1)
        finally:
            hooks.disable_hooks()
            hooks.zero_grad(set_to_none=True)

    @cached_property
    def _hooks(self) -> GradSampleModule:
        """Opacus's wrapper. It skips layers in eval mode, so those with weights leave that mode."""
        for layer in self._scorer.modules():
            layer.training = any(each.requires_grad for each in layer.parameters(recurse=False))
        return GradSampleModule(self._scorer, loss_reduction="sum", strict=False)


def _by_pair(weight: nn.Parameter, pairs: int) -> Tensor:
    by_response: Tensor | None = getattr(weight, "grad_sample", None)
    if by_response is None:
        return weight.new_zeros(pairs, weight.numel())
    return by_response.reshape(2, pairs, weight.numel()).sum(0)


def looped_gradients(comparisons: Comparisons, rows: Array, loss: PairLoss) -> Tensor:
    """Return what `pair_gradients` must equal: plain autograd, on one pair at a time."""
    gradients = [
        torch.autograd.grad(
            loss(comparisons.margins(row)).sum(), comparisons.weights, materialize_grads=True
        )
        for row in rows[:, None]
    ]
    return torch.stack([torch.cat([part.flatten() for part in each]) for each in gradients])
