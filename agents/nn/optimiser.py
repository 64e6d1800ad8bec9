"""Adam for networks with a member axis."""

import math

import torch
from torch import Tensor, nn

from trl_unlearn.agents.nn.ensemble import aligned, joined, trainable
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.losses import clipping_factor

# A dead unit's moments decay into denormal floats and stick there, which can halve a CPU's speed.
# So those too small to move a weight are set to 0, before they can decay that far.
UPDATES_PER_FLUSH, LEAST_MEAN, LEAST_SQUARE = 64, 1e-28, 1e-36


def flatten_weights(network: nn.Module) -> Tensor:
    """Make the trainable parameters views of one `[members, size]` tensor, and return that."""
    parameters, start = trainable(network), 0
    weights = joined(parameter.detach() for parameter in parameters)
    for parameter in parameters:
        size = parameter[0].numel()
        parameter.data = weights[:, start : start + size].view(parameter.shape)
        start += aligned(size)
    return weights


class MemberAdam:
    """AdamW, with each member's gradient clipped on its own.

    The parameters become views of `weights`, `[members, size]`, so that a step is one fused call.
    """

    def __init__(
        self, network: nn.Module, lr: float, max_norm: float = math.inf, weight_decay: float = 0.0
    ) -> None:
        self._lr, self._max_norm, self._weight_decay = lr, max_norm, weight_decay
        self.weights = flatten_weights(network)
        self._mean, self._square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self._updates, self._one = self.weights.new_zeros(()), self.weights.new_ones(())
        self._count = 0  # `_updates` again, to be read without waiting for a device.

    def step(self, gradient: Tensor) -> Tensor:
        """Clip the `joined` gradient in place, take a step, and return its norms before that."""
        norm: Tensor = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        self.unclipped_step(gradient.mul_(clipping_factor(norm, self._max_norm)))
        return norm

    def unclipped_step(self, gradient: Tensor) -> None:
        # The kernel behind `AdamW(fused=True)`, whose wrapper takes longer than it does.
        torch._fused_adamw_(
            [self.weights],
            [gradient],
            [self._mean],
            [self._square],
            [],
            [self._updates.add_(self._one)],
            lr=self._lr,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self._weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
        self._count += 1
        if self._count % UPDATES_PER_FLUSH == 0 and gradient.is_cpu:
            self._mean.copy_(self._mean.hardshrink(LEAST_MEAN))
            self._square.copy_(self._square.hardshrink(LEAST_SQUARE))

    def member_state(self, member: int | slice) -> State:
        return {
            "mean": self._mean[member],
            "square": self._square[member],
            "updates": self._updates,
        }

    def load_member_state(self, member: int | slice, state: State) -> None:
        copy_into(self.member_state(member), state)
        self._count = int(state["updates"])
