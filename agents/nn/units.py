"""Takes the user's units out of a network's inputs and rewards."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.agents.nn.features import Features
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.rows import LIMIT
from trl_unlearn.ops.scaling import centre_and_spread

# The reward's scale until one has been paid. Values are then 0 in any units, yet keep their order.
UNPAID = 2.0**-100


class Units(nn.Module):
    """Features with each member's numbers standardised, and the scale of its rewards.

    A number is read as `(x - mean) * factor`. The factor is 0 until the number has been seen to
    vary, since any other would depend on its units. Categories, flags and bytes of pixels have no
    units, and neither does anything else without `inputs`.
    """

    mean: Tensor
    factor: Tensor
    limit: Tensor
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
        self.register_buffer("mean", torch.zeros(members, 1, len(is_scaled), dtype=dtype))
        self.register_buffer("factor", (~is_scaled).to(dtype).repeat(members, 1, 1))
        self.register_buffer("limit", torch.where(is_scaled, LIMIT, torch.inf).to(dtype))
        self.register_buffer("reward_scale", torch.full((members, 1), UNPAID))

    def forward(self, rows: Tensor) -> Tensor:
        if self.has_inputs:
            observations = rows[..., : len(self.limit)]  # Without any appended mask.
            rows = ((observations - self.mean) * self.factor).clamp(-self.limit, self.limit)
        features: Tensor = self.plain.forward(rows)
        return features

    def scaled_rewards(self, rewards: Tensor) -> Tensor:
        """Return rewards `[members, rows]` as the network learns them, or 0 without a scale."""
        return rewards / self.reward_scale.where(self.reward_scale > UNPAID, torch.inf)

    def fit_inputs(self, member: int, rows: Array, keeps_fitted: bool = False) -> None:
        """Fit to encoded observations. A number that is constant in them stays as it was."""
        mean, factor = (each[member, 0].cpu().numpy() for each in (self.mean, self.factor))
        for entries in self._groups:
            column = rows[:, entries].ravel()
            column = column[~np.isnan(column)]  # A log may have gaps.
            if len(column) and not (keeps_fitted and factor[entries].any()):
                centre, spread = centre_and_spread(column)
                if spread > np.finfo(factor.dtype).tiny:
                    mean[entries], factor[entries] = centre, 1 / spread
        self.mean[member, 0], self.factor[member, 0] = map(torch.tensor, (mean, factor))

    def member_weights(self, member: int) -> dict[str, Tensor]:
        inputs = {"mean": self.mean[member, 0], "factor": self.factor[member, 0]}
        return (inputs if self.has_inputs else {}) | {"reward_scale": self.reward_scale[member]}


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
