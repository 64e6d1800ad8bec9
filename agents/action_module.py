"""A policy as a traceable module, from raw observations to actions as the environment has them."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.core.codecs import BoxCodec, Codecs, DiscreteCodec, ObservationCodec
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.policy_module import module_of
from trl_unlearn.core.spaces import Description, Leaf


class ActionModule(nn.Module):
    """Encodes a batch of observations, runs the policy's module, and decodes its actions.

    Under a gate it returns `(action, ask)`. It checks no values, so that it can be exported.
    It takes an `action_mask` if, and only if, its codec appends one.
    """

    def __init__(self, policy: Policy, codecs: Codecs) -> None:
        super().__init__()
        self.policy, self.observations = module_of(policy), codecs.observations
        self.actions = ObservationCodec(codecs.actions.description)
        leaves = self.observations.leaves
        starts = [np.zeros(0) if leaf.start is None else leaf.start for leaf in leaves]
        self._start_sizes = [len(each) for each in starts]
        self.starts = nn.Buffer(torch.tensor(np.concatenate(starts), dtype=torch.int64))
        codec = codecs.actions
        self.decoder = _Clip(codec) if isinstance(codec, BoxCodec) else _Lookup(codec, self.actions)

    def forward(
        self, observation: Any, step: Tensor | None = None, action_mask: Tensor | None = None
    ) -> Any:
        rows = self._encode(self._flat_parts(observation))
        if action_mask is not None:
            rows = torch.cat([rows, (action_mask != 0).to(rows.dtype)], 1)
        if step is None:
            step = torch.zeros_like(rows[:, 0], dtype=torch.int64)
        if not self.policy.can_ask:
            return self._decode(self.policy(rows, step))
        # The raw values are checked, since a cast to a category or a byte hides a NaN.
        raw = torch.cat([each.float() for each in self._flat_parts(observation)], 1)
        is_finite = raw.isfinite().all(1)
        is_kept = is_finite[:, None]
        if (mask := self.observations.mask) is not None:  # Even a guess must be legal.
            entries = torch.arange(rows.shape[1], device=rows.device)
            is_kept = is_kept | ((entries >= mask.start) & (entries < mask.stop))
        action, ask = self.policy(rows.where(is_kept, 0), step)
        return self._decode(action), ask | ~is_finite

    def _flat_parts(self, observation: Any) -> list[Tensor]:
        leaves = self.observations.leaves
        return [part_at(observation, leaf).reshape(-1, leaf.size) for leaf in leaves]

    def _encode(self, raw: list[Tensor]) -> Tensor:
        dtype = getattr(torch, self.observations.dtype.name)
        paired = zip(raw, self.starts.split(self._start_sizes), strict=True)
        parts = [values.long() - start if len(start) else values for values, start in paired]
        return torch.cat([part.to(dtype) for part in parts], 1)

    def _decode(self, action: Tensor) -> Any:
        leaves = self.actions.leaves
        columns = self.decoder(action).split([leaf.size for leaf in leaves], 1)
        parts = (own.reshape(-1, *leaf.shape) for own, leaf in zip(columns, leaves, strict=True))
        return nested(self.actions.description, parts)


class MaskArgument(nn.Module):
    """An `ActionModule` that is called as `(observation, action_mask)`, as its export is."""

    def __init__(self, acting: ActionModule) -> None:
        super().__init__()
        self.acting = acting

    def forward(self, observation: Any, action_mask: Tensor) -> Any:
        return self.acting(observation, None, action_mask)


class _Lookup(nn.Module):
    """Decodes indices into flat actions."""

    def __init__(self, codec: DiscreteCodec, layout: ObservationCodec) -> None:
        super().__init__()
        table = [
            np.concatenate([np.ravel(part_at(action, leaf)) for leaf in layout.leaves])
            for action in map(codec.decode, range(codec.count))
        ]
        self.table, self.dtype = nn.Buffer(torch.tensor(np.array(table, np.int64))), torch.int64

    def forward(self, index: Tensor) -> Tensor:
        return self.table[index]


class _Clip(nn.Module):
    """Gives continuous actions their space's bounds and dtype."""

    def __init__(self, codec: BoxCodec) -> None:
        super().__init__()
        self.bounds = nn.Buffer(torch.tensor(np.stack([codec.low, codec.high])))
        self.dtype = torch.from_numpy(codec.decode(np.zeros(codec.shape))).dtype

    def forward(self, action: Tensor) -> Tensor:
        return action.double().clamp(self.bounds[0], self.bounds[1]).to(self.dtype)


def part_at(value: Any, leaf: Leaf) -> Any:
    """Return one leaf's array from a value of a Dict or Tuple space, or of any other."""
    return functools.reduce(operator.getitem, leaf.path, value)


def nested(space: Description, leaves: Iterator[Tensor]) -> Any:
    """Arrange one tensor for each leaf into the dicts and tuples of `space`."""
    if "parts" not in space:
        return next(leaves)
    parts = {key: nested(part, leaves) for key, part in space["parts"]}
    return parts if space["type"] == "Dict" else tuple(parts.values())
