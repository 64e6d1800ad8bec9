"""A policy as a traceable module, from raw observations to actions as the environment has them."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.policy_module import module_of
from trl_unlearn.core.spaces import Codecs, Description, Leaf, ObservationCodec


class ActionModule(nn.Module):
    """Encodes a batch of observations, runs the policy's module, and decodes its actions.

    Under a gate it returns `(action, ask)`. It checks no values, so that it can be exported.
    """

    def __init__(self, policy: Policy, codecs: Codecs) -> None:
        super().__init__()
        self.policy, self.observations = module_of(policy), codecs.observations
        self.actions = ObservationCodec(codecs.actions.description)
        leaves = self.observations.leaves
        starts = [np.zeros(0) if leaf.start is None else leaf.start for leaf in leaves]
        self._start_sizes = [len(each) for each in starts]
        self.starts = nn.Buffer(torch.tensor(np.concatenate(starts), dtype=torch.int64))
        decoded = map(codecs.actions.decode, range(codecs.actions.count))
        table = [
            np.concatenate([np.ravel(part_at(action, leaf)) for leaf in self.actions.leaves])
            for action in decoded
        ]
        self.action_table = nn.Buffer(torch.tensor(np.array(table), dtype=torch.int64))

    def forward(self, observation: Any, step: Tensor | None = None) -> Any:
        rows = self._encode(self._flat_parts(observation))
        if step is None:
            step = torch.zeros_like(rows[:, 0], dtype=torch.int64)
        if not self.policy.can_ask:
            return self._decode(self.policy(rows, step))
        # The raw values are checked, since a cast to a category or a byte hides a NaN.
        raw = torch.cat([each.float() for each in self._flat_parts(observation)], 1)
        is_finite = raw.isfinite().all(1)
        action, ask = self.policy(rows.where(is_finite[:, None], 0), step)
        return self._decode(action), ask | ~is_finite

    def _flat_parts(self, observation: Any) -> list[Tensor]:
        leaves = self.observations.leaves
        return [part_at(observation, leaf).reshape(-1, leaf.size) for leaf in leaves]

    def _encode(self, raw: list[Tensor]) -> Tensor:
        dtype = torch.uint8 if self.observations.dtype == np.uint8 else torch.float32
        paired = zip(raw, self.starts.split(self._start_sizes), strict=True)
        parts = [values.long() - start if len(start) else values for values, start in paired]
        return torch.cat([part.to(dtype) for part in parts], 1)

    def _decode(self, action: Tensor) -> Any:
        leaves = self.actions.leaves
        columns = self.action_table[action].split([leaf.size for leaf in leaves], 1)
        parts = (own.reshape(-1, *leaf.shape) for own, leaf in zip(columns, leaves, strict=True))
        return nested(self.actions.description, parts)


def part_at(value: Any, leaf: Leaf) -> Any:
    """Return one leaf's array from a value of a Dict or Tuple space, or of any other."""
    return functools.reduce(operator.getitem, leaf.path, value)


def nested(space: Description, leaves: Iterator[Tensor]) -> Any:
    """Arrange one tensor for each leaf into the dicts and tuples of `space`."""
    if "parts" not in space:
        return next(leaves)
    parts = {key: nested(part, leaves) for key, part in space["parts"]}
    return parts if space["type"] == "Dict" else tuple(parts.values())
