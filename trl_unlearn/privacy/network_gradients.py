"""Clips and sums the units' gradients in any network, in the cheapest way that fits each unit."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.losses import clipping_factor
from trl_unlearn.privacy import books
from trl_unlearn.privacy.labels import Labels
from trl_unlearn.privacy.mechanisms import as_float64, clipped_sum, shaped_like, sums_by_owner
from trl_unlearn.privacy.pair_gradients import Take, passes
from trl_unlearn.privacy.units import PrivacyUnits

# The most floats of pairs' gradients that are held at once.
FORMED_FLOATS = 2**25


@dataclass
class NetworkComparisons:
    """Pairs under any network, of which `pairs_per_pass` go through it at once.

    `padded_lengths` has the length that `take` pads each pair to, were it alone. Only equal ones
    share a pass: some models read their padding, and one unit would then move others' gradients.
    So would the coarse rounding of bfloat16, which follows a pass's shape, unless it
    `fills_passes`. If the network is not `is_separable` by its books, no two units share a pass.
    """

    scorer: nn.Module
    take: Take
    chosen: Array
    rejected: Array
    pairs_per_pass: int
    padded_lengths: Array | None = None
    fills_passes: bool = False
    is_separable: bool = True

    def __post_init__(self) -> None:
        self.weights = [weight for weight in self.scorer.parameters() if weight.requires_grad]

    @cached_property
    def _floats(self) -> int:
        return sum(weight.numel() for weight in self.weights)

    def margins(self, rows: Array, signs: Tensor | None = None) -> Tensor:
        both = np.column_stack([self.chosen[rows], self.rejected[rows]])
        if signs is not None:
            both = np.where(signs.numpy()[:, None] < 0, both[:, ::-1], both)
        rewards: Tensor = self.scorer(self.take(both.ravel()))
        margins = rewards[::2] - rewards[1::2]
        return margins if signs is None else margins * signs.to(margins.device)

    def sum_of_clipped(
        self, rows: Array, labels: Labels, units: PrivacyUnits, clip: float
    ) -> Tensor:
        total = as_float64(self.weights[0].new_zeros(1)).new_zeros(self._floats)
        owners = units.owners[rows]
        is_alone = (np.bincount(owners)[owners] == 1) & self.is_separable
        alone, rest = rows[is_alone], rows[~is_alone]
        for places in self._passes(alone):
            self._add_pairs(total, self._books(alone[places], labels), clip)
        if self.is_separable and self._floats * self.pairs_per_pass <= FORMED_FLOATS:
            self._add_formed_units(total, rest, labels, units, clip)
        else:
            for own in np.split(rest, np.flatnonzero(np.diff(units.owners[rest])) + 1):
                self._add_unit(total, own, labels, clip)
        return total

    def _passes(self, rows: Array) -> Iterator[Array]:
        """Yield the places in `rows` of each pass."""
        lengths = 0 * rows if self.padded_lengths is None else self.padded_lengths[rows]
        for length in np.unique(lengths):
            yield from passes(np.flatnonzero(lengths == length), self.pairs_per_pass)

    def _books(self, rows: Array, labels: Labels) -> books.Books:
        filled = np.resize(rows, self.pairs_per_pass) if self.fills_passes else rows
        found = books.keep_books(
            self.scorer, len(filled), lambda: labels.loss_on(filled)(self.margins(filled)).sum()
        )
        own = operator.itemgetter(slice(len(rows)))
        return {
            weight: [books.mapped(own, each) for each in uses] for weight, uses in found.items()
        }

    def _add_pairs(self, total: Tensor, found: books.Books, clip: float) -> None:
        """Add pairs that are each a unit. One whose gradient is not finite adds nothing."""
        norms = torch.stack([*map(books.squared_norms, found.values())]).sum(0).sqrt()
        factors, are_finite = clipping_factor(norms, clip).nan_to_num(0.0), norms.isfinite().cpu()
        for weight, part in zip(self.weights, shaped_like(total, self.weights), strict=True):
            for entry in found.pop(weight, ()):
                finite = entry if are_finite.all() else books.mapped(_finite, entry)
                books.add_weighted(part, finite, factors)

    def _add_formed_units(
        self, total: Tensor, rows: Array, labels: Labels, units: PrivacyUnits, clip: float
    ) -> None:
        """Add units of several pairs, from each pair's own gradient."""

        def shares_of(part: Array) -> tuple[Tensor, Array]:
            shares = torch.from_numpy(units.shares[part, None]).to(self.weights[0].device)
            return self.pair_gradients(part, labels).mul_(shares), units.owners[part]

        for by_unit in sums_by_owner(map(shares_of, passes(rows, FORMED_FLOATS // self._floats))):
            total += clipped_sum(by_unit, clip)

    def _add_unit(self, total: Tensor, rows: Array, labels: Labels, clip: float) -> None:
        """Add one unit by plain autograd, in passes of its own."""
        self.scorer.zero_grad()
        for own in (rows[places] for places in self._passes(rows)):
            (labels.loss_on(own)(self.margins(own)).sum() / len(rows)).backward()
        norms = [each.grad.norm(dim=-1).flatten() for each in self.weights if each.grad is not None]
        if norms and (norm := as_float64(torch.cat(norms)).norm().cpu()).isfinite():
            factor = float(clipping_factor(norm, clip))
            for weight, part in zip(self.weights, shaped_like(total, self.weights), strict=True):
                if weight.grad is not None:
                    part += weight.grad.mul_(factor).to(part.device)
        self.scorer.zero_grad()

    def pair_gradients(self, rows: Array, labels: Labels) -> Tensor:
        """Return each pair's gradient, as `[rows, all weights]`."""
        gradients = self.weights[0].new_zeros(len(rows), self._floats)
        parts = gradients.split([weight.numel() for weight in self.weights], 1)
        for places in self._passes(rows):
            found, at = self._books(rows[places], labels), torch.from_numpy(places)
            for weight, part in zip(self.weights, parts, strict=True):
                for entry in found.get(weight, ()):
                    part.index_add_(0, at.to(part.device), books.formed(entry, weight).flatten(1))
        return gradients


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)


def books_are_right(pairs: NetworkComparisons, tolerance: float) -> bool:
    """Return whether each of two pairs has, in its own books only, the gradient that it has alone.

    That fails where a layer mixes its rows, or a weight is used outside its layer.
    """
    return all(_books_are_right_for(row, pairs, tolerance) for row in range(2))


def _books_are_right_for(row: int, pairs: NetworkComparisons, tolerance: float) -> bool:
    rows, weights, errors = np.arange(2), pairs.weights, []
    try:
        found = books.keep_books(pairs.scorer, 2, lambda: pairs.margins(rows)[row])
    except Exception:
        return False
    alone = torch.autograd.grad(pairs.margins(rows[[row]])[0], weights, materialize_grads=True)
    for weight, wanted in zip(weights, alone, strict=True):
        uses = (books.formed(each, weight) for each in found.get(weight, ()))
        both = sum(uses, wanted.new_zeros(2, *[1] * wanted.dim()))
        if both[1 - row].cpu().any():
            return False
        errors.append([float(each.norm().cpu()) for each in (both[row] - wanted, wanted)])
    error, size = np.linalg.norm(errors, axis=0)
    return bool(error <= tolerance * size)
