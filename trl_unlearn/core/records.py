"""What environments produce and learners consume. The first axis is always the member."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorClass
from torch import Tensor

from trl_unlearn.core.interfaces import Array


class Transitions(TensorClass):
    """One-step records, `[members, steps, copies]`. A member has copies of its environment."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    terminated: Tensor
    truncated: Tensor
    user: Tensor
    episode: Tensor


class Batch(NamedTuple):
    """Sampled rows, `[members, rows]`, with the TD target `reward + discount * V(next state)`."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_observation: Tensor

    @classmethod
    def of_members(cls, members: Sequence["Steps"]) -> "Batch":
        return cls(*(torch.from_numpy(np.stack(column)) for column in zip(*members, strict=True)))

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(column.to(device) for column in self))

    def by_member(self) -> list["Steps"]:
        columns = (column.cpu().numpy() for column in self)
        return [Steps(*own) for own in zip(*columns, strict=True)]


class Weighted(NamedTuple):
    """A source's rows, and each one's weight in the loss. None is 1 for all."""

    rows: Batch
    weight: Tensor | None = None


class Steps(NamedTuple):
    """One member's single steps, with a `Batch`'s columns, on the CPU."""

    observation: Array
    action: Array
    reward: Array
    discount: Array
    next_observation: Array

    def without_masks(self, size: int | None) -> "Steps":
        """Keep the first `size` entries of each observation, which any appended mask follows."""
        seen, reached = self.observation[:, :size], self.next_observation[:, :size]
        return self._replace(observation=seen, next_observation=reached)

    def at(self, rows: Array | slice) -> "Steps":
        return Steps(*(column[rows] for column in self))
