"""Turns encoded observations into a network's input features."""

import torch
from torch import Tensor, nn

from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.spaces import Leaf


class Features(nn.Module):
    """Makes categories one-hot, and scales pixels to [0, 1] with channels first. Numbers stay.

    An appended action mask is left out. `mask` is the place of any mask in a row.
    """

    offsets: Tensor

    def __init__(self, codec: ObservationCodec) -> None:
        super().__init__()
        self._leaves, self.mask = codec.leaves, codec.mask
        self._has_gaps = codec.has_gaps
        self._kept = codec.size if codec.appends_mask else None
        self._sizes = [leaf.size for leaf in codec.leaves]
        self.register_buffer(
            "offsets", torch.cat([_one_hot_offsets(leaf) for leaf in codec.leaves])
        )

    def forward(self, rows: Tensor) -> Tensor:
        if self._has_gaps:  # After `Units`, 0 is the member's own centre.
            rows = rows.nan_to_num(0.0)
        if self._kept:
            rows = rows[..., : self._kept].contiguous()
        if len(self._leaves) == 1:
            return _expand(self._leaves[0], rows, self.offsets)
        parts = zip(
            self._leaves, rows.split(self._sizes, -1), self.offsets.split(self._sizes), strict=True
        )
        return torch.cat([_expand(*part) for part in parts], -1)


class Standardised(nn.Module):
    """Standardises features by each member's `mean` and `scale`, which its learner fits."""

    mean: Tensor
    scale: Tensor

    def __init__(self, codec: ObservationCodec, members: int) -> None:
        super().__init__()
        self.plain, self.mask = Features(codec), codec.mask
        self.register_buffer("mean", torch.zeros(members, 1, codec.feature_count))
        self.register_buffer("scale", torch.ones(members, 1, codec.feature_count))

    def forward(self, rows: Tensor) -> Tensor:
        standard: Tensor = (self.plain(rows) - self.mean) / self.scale
        return standard

    def member_weights(self, member: int) -> dict[str, Tensor]:
        return {"mean": self.mean[member, 0], "scale": self.scale[member, 0]}


def _one_hot_offsets(leaf: Leaf) -> Tensor:
    if leaf.counts is None:
        return torch.zeros(leaf.size, dtype=torch.int64)
    return torch.from_numpy(leaf.counts.cumsum() - leaf.counts)


def _expand(leaf: Leaf, values: Tensor, offsets: Tensor) -> Tensor:
    if leaf.counts is not None:
        blank = values.new_zeros((*values.shape[:-1], leaf.feature_count), dtype=torch.float32)
        return blank.scatter_(-1, values.long() + offsets, 1.0)
    if leaf.image_axes is not None:
        image = values.unflatten(-1, leaf.shape)
        values = image.permute(0, 1, *(2 + axis for axis in leaf.image_axes)).flatten(2)
    return values.float() if leaf.scale == 1 else values / leaf.scale
