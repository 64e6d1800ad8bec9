"""Adam for networks with a member axis."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from trl_unlearn.agents.members import aligned
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.losses import clipping_factor


class MemberAdam:
    """Moves the parameters into one `[members, size]` tensor, which they then view.

    Clipping is then one norm for each row, and Adam is one fused call.
    """

    def __init__(self, network: nn.Module, lr: float, max_norm: float) -> None:
        self._lr, self._max_norm = lr, max_norm
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        sizes = [parameter[0].numel() for parameter in parameters]
        self._weights = parameters[0].new_zeros(len(parameters[0]), sum(map(aligned, sizes)))
        self._gradient, self._mean, self._square = (
            torch.zeros_like(self._weights) for _ in range(3)
        )
        self._updates = self._weights.new_zeros(())

        self._parameters, self._gradient_views, start = parameters, [], 0
        for parameter, size in zip(parameters, sizes, strict=True):
            view = self._weights[:, start : start + size].view(parameter.shape)
            parameter.data = view.copy_(parameter.detach())
            self._gradient_views.append(self._gradient[:, start : start + size].view_as(view))
            start += aligned(size)

    def descend(self, losses: Tensor) -> Tensor:
        """Take one step on each member's loss. Returns the gradient norms before clipping."""
        gradients = torch.autograd.grad(losses.sum(), self._parameters, materialize_grads=True)
        for view, gradient in zip(self._gradient_views, gradients, strict=True):
            view.copy_(gradient)
        norm: Tensor = torch.linalg.vector_norm(self._gradient, dim=1)
        self._gradient.mul_(clipping_factor(norm, self._max_norm).unsqueeze(1))
        adam(
            [self._weights],
            [self._gradient],
            [self._mean],
            [self._square],
            [],
            [self._updates],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._lr,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        return norm

    def member_state(self, member: int) -> State:
        return {
            "mean": self._mean[member],
            "square": self._square[member],
            "updates": self._updates,
        }

    def load_member_state(self, member: int, state: State) -> None:
        copy_into(self.member_state(member), state)
