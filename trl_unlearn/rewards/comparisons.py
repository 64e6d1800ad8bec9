"""A model joined to its training pairs: their margins, and a gradient for each pair."""

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.from_opacus import GradSampleModule
from trl_unlearn.ops.losses import clipping_factor
from trl_unlearn.ops.mechanisms import clipped_sum, sums_by_owner
from trl_unlearn.rewards.labels import Labels, PairLoss
from trl_unlearn.rewards.units import Units

# Item numbers to one batch of a network's input.
Take = Callable[[Array], Tensor]

# The most floats of per-response gradients that one pass may hold.
GRADIENT_FLOATS = 2**27


class Comparisons(Protocol):
    weights: list[nn.Parameter]
    pairs_per_pass: int

    def margins(self, rows: Array) -> Tensor: ...

    def sum_of_clipped(self, rows: Array, labels: Labels, units: Units, clip: float) -> Tensor:
        """The sum of the units' gradients, flat. Each is a mean over its pairs, cut to `clip`."""


def passes(rows: Array, size: int) -> Iterator[Array]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def slopes(loss: PairLoss, margins: Tensor) -> Tensor:
    margins = margins.detach().requires_grad_()
    return torch.autograd.grad(loss(margins).sum(), margins)[0]


def differences(features: Tensor, chosen: Array, rejected: Array) -> Tensor:
    """Entries that are not finite become 0, or one pair would spoil every sum."""
    first, second = (torch.from_numpy(each).to(features.device) for each in (chosen, rejected))
    return features[first].sub_(features[second]).nan_to_num_(0.0, 0.0, 0.0)


class LinearComparisons:
    """A pair's gradient is its difference of features, times the loss's slope."""

    def __init__(self, head: nn.Linear, differences: Tensor) -> None:
        self.differences = differences
        # A view: training it trains the head.
        self.weights = [nn.Parameter(head.weight.detach()[0])]
        self.pairs_per_pass = len(differences)
        self._norms = torch.linalg.vector_norm(differences, dim=1)

    def _on_device(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.differences.device)

    def margins(self, rows: Array) -> Tensor:
        if 4 * len(rows) > len(self.differences):  # Then copying the rows costs more than it saves.
            return (self.differences @ self.weights[0])[self._on_device(rows)]
        return self.differences[self._on_device(rows)] @ self.weights[0]

    def sum_of_clipped(self, rows: Array, labels: Labels, units: Units, clip: float) -> Tensor:
        margins, picked = self.margins(rows), self._on_device(rows)
        factors = slopes(labels.loss_on(rows), margins).nan_to_num(0.0)
        if units.are_pairs:
            factors *= clipping_factor(factors.abs() * self._norms[picked], clip).nan_to_num(0.0)
            return torch.autograd.grad(margins, self.weights, factors)[0]
        starts = self._on_device(np.unique(units.owners[rows], return_index=True)[1])
        factors *= self._on_device(units.shares[rows])
        by_unit = functional.embedding_bag(
            picked, self.differences, starts, mode="sum", per_sample_weights=factors
        )
        return clipped_sum(by_unit, clip)


class NetworkComparisons:
    """Opacus gives each response's gradient. A pair's two are added before anything is clipped."""

    def __init__(
        self, scorer: nn.Module, take: Take, chosen: Array, rejected: Array, most_pairs: int
    ) -> None:
        self._scorer, self._take, self._chosen, self._rejected = scorer, take, chosen, rejected
        self.weights = [weight for weight in scorer.parameters() if weight.requires_grad]
        floats = 2 * sum(weight.numel() for weight in self.weights)
        self.pairs_per_pass = max(1, min(most_pairs, GRADIENT_FLOATS // floats))

    def margins(self, rows: Array) -> Tensor:
        both = np.concatenate([self._chosen[rows], self._rejected[rows]])
        rewards: Tensor = self._scorer(self._take(both)).reshape(2, -1)
        return rewards[0] - rewards[1]

    def sum_of_clipped(self, rows: Array, labels: Labels, units: Units, clip: float) -> Tensor:
        total = self.weights[0].new_zeros(sum(weight.numel() for weight in self.weights))

        def shares_of(part: Array) -> tuple[Tensor, Array]:
            shares = torch.from_numpy(units.shares[part, None]).to(total.device)
            return self.pair_gradients(part, labels.loss_on(part)).mul_(shares), units.owners[part]

        for by_unit in sums_by_owner(map(shares_of, passes(rows, self.pairs_per_pass))):
            total += clipped_sum(by_unit, clip)
        return total

    def pair_gradients(self, rows: Array, loss: PairLoss) -> Tensor:
        """`[rows, all weights]`."""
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
        """Opacus skips layers in evaluation mode. Those with weights leave it; dropout does not."""
        for layer in self._scorer.modules():
            layer.training = any(each.requires_grad for each in layer.parameters(recurse=False))
        return GradSampleModule(self._scorer, loss_reduction="sum", strict=False)


def _by_pair(weight: nn.Parameter, pairs: int) -> Tensor:
    by_response: Tensor | None = getattr(weight, "grad_sample", None)
    if by_response is None:
        return weight.new_zeros(pairs, weight.numel())
    return by_response.reshape(2, pairs, weight.numel()).sum(0)


def looped_gradients(comparisons: Comparisons, rows: Array, loss: PairLoss) -> Tensor:
    """What `pair_gradients` must equal: plain autograd, on one pair at a time."""
    gradients = [
        torch.autograd.grad(
            loss(comparisons.margins(row)).sum(), comparisons.weights, materialize_grads=True
        )
        for row in rows[:, None]
    ]
    return torch.stack([torch.cat([part.flatten() for part in each]) for each in gradients])
