"""Takes the user's units out of a network's inputs and rewards."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.agents.nn.features import Features, Standardised
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.rows import LIMIT
from trl_unlearn.ops.scaling import bulk_under_a_heavy_tail, centre_and_spread, compressed

# The reward's scale until one has been paid. Values are then 0 in any units, yet keep their order.
UNPAID = 2.0**-100
# Values end abruptly, as a clock's do, if the last lies within `NEAR_END` spreads of the centre and
# a twentieth of them within `CROWDED` of the last. They are then clipped just past that end.
NEAR_END, CROWDED, ABRUPT_LIMIT = 1.9, 0.3, 2.0
# A scale from another task gives way if the target's number varies by less than this in it.
LEAST_SPREAD = 1 / 32
# A number that has a scale turns heavy-tailed only as its spread grows by this factor. An agent
# that learns to hold still only narrows the bulk, and a new scale would undo what it has learned.
TAIL_GROWTH = 1.25


class InputScale(NamedTuple):
    """How one number is read: `(x - mean) * factor`, clipped, and compressed if that is 1."""

    mean: float
    factor: float
    low: float
    high: float
    compression: float


class Units(nn.Module):
    """Features with each member's numbers standardised, and the scale of its rewards.

    Each number has an `InputScale`. Its factor is 0 until the number has been seen to vary, since
    any other would depend on its units. Categories, flags and bytes of pixels have no units, and
    neither does anything else without `inputs`.
    """

    mean: Tensor
    factor: Tensor
    low: Tensor
    high: Tensor
    compression: Tensor
    reward_scale: Tensor

    def __init__(self, codec: ObservationCodec, members: int, inputs: bool = True) -> None:
        super().__init__()
        self.plain, self.mask = Features(codec), codec.mask
        self._groups = list(_entries_with_units(codec)) if inputs else []
        self.has_inputs = bool(self._groups)
        is_scaled = torch.zeros(codec.size * self.has_inputs, dtype=torch.bool)
        for entries in self._groups:
            is_scaled[entries] = True
        dtype = torch.float64 if codec.dtype == np.float64 else torch.float32
        # The limits are saved among the weights, where an infinity means that training diverged.
        limit = torch.where(is_scaled, LIMIT, torch.finfo(torch.float32).max)
        zeros = torch.zeros(len(is_scaled))
        unfitted = zeros, ~is_scaled, -limit, limit, zeros
        for name, values in zip(InputScale._fields, unfitted, strict=True):
            self.register_buffer(name, values.to(dtype).repeat(members, 1, 1))
        self.register_buffer("reward_scale", torch.full((members, 1), UNPAID))

    def forward(self, rows: Tensor) -> Tensor:
        if self.has_inputs:
            observations = rows[..., : self.mean.shape[-1]]  # Without any appended mask.
            scores = ((observations - self.mean) * self.factor).clamp(self.low, self.high)
            rows = compressed(scores, self.compression)
        features: Tensor = self.plain.forward(rows)
        return features

    def scaled_rewards(self, rewards: Tensor) -> Tensor:
        """Return rewards `[members, rows]` as the network learns them, or 0 without a scale."""
        return rewards / self.reward_scale.where(self.reward_scale > UNPAID, torch.inf)

    def fit_inputs(
        self, member: int, rows: Array, keeps_fitted: bool = False, target: Array | None = None
    ) -> None:
        """Fit to encoded observations. A number that is constant in them stays as it was.

        If `rows` mix several tasks, a scale that would hide the `target`'s values gives way.
        """
        own = self._inputs(member)
        table = torch.stack(list(own.values())).cpu().numpy()
        for entries in self._groups:
            old = InputScale(*table[:, entries.start].tolist())
            new = _fitted(rows[:, entries], old)
            alone = None if target is None else _fitted(target[:, entries], old)
            if new and alone and not _widened(new, alone):
                new = alone
            if new and new.factor < 1 / np.finfo(table.dtype).tiny:
                kept = _widened(old, new) if keeps_fitted else None
                table[:, entries] = np.array(kept or new)[:, None]
        for view, values in zip(own.values(), table, strict=True):
            view.copy_(torch.from_numpy(values))

    def _inputs(self, member: int) -> dict[str, Tensor]:
        return {name: self.get_buffer(name)[member, 0] for name in InputScale._fields}

    def member_weights(self, member: int) -> dict[str, Tensor]:
        inputs = self._inputs(member) if self.has_inputs else {}
        return inputs | {"reward_scale": self.reward_scale[member]}


class ScaledNetworks(nn.Module):
    """An algorithm's networks. They read `features`, whose `units` also scale any rewards."""

    def __init__(self, features: Features | Standardised | Units) -> None:
        super().__init__()
        self.features = features
        self.units = features if isinstance(features, Units) else None

    def scaled_rewards(self, rewards: Tensor) -> Tensor:
        return self.units.scaled_rewards(rewards) if self.units else rewards

    def in_users_units(self, values: Tensor) -> Tensor:
        """Undo the scaling of rewards in values `[members, ...]`."""
        if not self.units:
            return values
        return values * self.units.reward_scale.view(-1, *[1] * (values.ndim - 1))


def _fitted(cells: Array, old: InputScale) -> InputScale | None:
    """Return a column's scale, or None for a constant. One that was compressed stays so.

    A network knows nothing about a number past the end of those that it saw. So a timestamp from
    long after training reads about as the latest one in it.
    """
    if not len(column := cells[~np.isnan(cells)]):  # A log may have gaps.
        return None
    centre, spread = centre_and_spread(column)
    may_be_heavy = old.compression or not old.factor or spread * old.factor > TAIL_GROWTH
    if may_be_heavy and (bulk := bulk_under_a_heavy_tail(column, bool(old.compression))):
        return InputScale(bulk[0], 1 / bulk[1], -(LIMIT**4), LIMIT**4, 1)
    if not spread:
        return None
    scores = (column.astype(float) - centre) / spread
    return InputScale(centre, 1 / spread, -_upper_limit(-scores), _upper_limit(scores), 0)


def _upper_limit(scores: Array) -> float:
    last = scores.max()
    is_abrupt = last < NEAR_END and 20 * (scores > last - CROWDED).sum() >= len(scores)
    return ABRUPT_LIMIT if is_abrupt else LIMIT


def _widened(old: InputScale, new: InputScale) -> InputScale | None:
    """Return `old` with limits that take in those of `new`, or None if it hides the new values."""
    centre, spread = (new.mean - old.mean) * old.factor, old.factor / new.factor
    if spread < LEAST_SPREAD or abs(centre) + spread > LIMIT or new.compression > old.compression:
        return None
    low, high = (np.clip(centre + end * spread, -LIMIT, LIMIT) for end in (new.low, new.high))
    return old._replace(low=min(old.low, low), high=max(old.high, high))


def _entries_with_units(codec: ObservationCodec) -> Iterator[slice]:
    """Yield the entries of a row that share a scale: each number alone, or a whole image."""
    start = 0
    for leaf in codec.leaves:
        whole, start = slice(start, start + leaf.size), start + leaf.size
        if leaf.box is None or whole == codec.mask or (leaf.is_bytes and len(leaf.shape) > 1):
            continue
        if leaf.image_axes is None:
            yield from (slice(at, at + 1) for at in range(whole.start, whole.stop))
        else:
            yield whole
