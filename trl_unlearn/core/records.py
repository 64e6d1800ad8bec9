"""What environments produce and learners consume. The first axis is always the member."""

from typing import NamedTuple

from tensordict import TensorClass
from torch import Tensor


class Transitions(TensorClass):
    """One-step records, `[members, steps, lanes]`. A lane is one copy of an environment."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    terminated: Tensor
    truncated: Tensor
    user: Tensor
    episode: Tensor


class Batch(NamedTuple):
    """Sampled rows, `[members, rows]`, whose label is `reward + discount * V(next_observation)`."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_observation: Tensor
