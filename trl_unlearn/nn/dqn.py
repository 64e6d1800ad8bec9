"""DQN (Mnih et al., 2015): a Q-network, its TD target and its loss."""

import copy
import itertools
from collections.abc import Sequence
from typing import Literal, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn import functional

from trl_unlearn.core.errors import UserError
from trl_unlearn.nn.checks import require_count
from trl_unlearn.nn.network_calls import (
    LossWithTarget,
    follow,
    frozen_outputs_of,
    outputs_of,
    stop_training,
)
from trl_unlearn.nn.transitions import (
    Key,
    TransitionBatch,
    action_indices,
    allowed_by,
    read_transitions,
    write_td_errors,
)
from trl_unlearn.ops.bellman import among_legal


class QNetwork(nn.Module):
    """A ReLU perceptron from observations `[..., observation_size]` to values `[..., actions]`.

    With no `hidden` layers it is linear. With `dueling`, Q is a state value plus advantages with a
    mean of zero. With `layer_norm`, each hidden layer is normalised before its ReLU. With
    `start_at_zero` its first outputs are all 0, as RWT's correction should be.
    """

    def __init__(
        self,
        observation_size: int,
        actions: int,
        hidden: Sequence[int] = (64, 64),
        *,
        dueling: bool = False,
        layer_norm: bool = False,
        start_at_zero: bool = False,
    ) -> None:
        super().__init__()
        require_count("observation_size", observation_size)
        require_count("actions", actions)
        for width in hidden:
            require_count("each hidden width", width)
        self.observation_size, self.dueling, self.layer_norm = observation_size, dueling, layer_norm
        widths = [observation_size, *hidden, actions + 1 if dueling else actions]
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in itertools.pairwise(widths))
        if start_at_zero:
            for parameter in self.layers[-1].parameters():
                nn.init.zeros_(parameter)

    def forward(self, observation: Tensor) -> Tensor:
        if observation.shape[-1:] != (self.observation_size,):
            raise UserError(
                f"observations must have shape (..., {self.observation_size}), not "
                f"{tuple(observation.shape)}: flatten them, and make any categories one-hot"
            )
        *inner, last = self.layers
        hidden = observation.to(cast(nn.Linear, last).weight.dtype)
        for layer in inner:
            hidden = layer(hidden)
            if self.layer_norm:
                hidden = functional.layer_norm(hidden, hidden.shape[-1:])
            hidden = hidden.relu()
        outputs: Tensor = last(hidden)
        if not self.dueling:
            return outputs
        value, advantage = outputs[..., :1], outputs[..., 1:]
        return value + advantage - advantage.mean(-1, keepdim=True)


class TDLoss(LossWithTarget):
    """What `DQNLoss` and `RWTLoss` share: a network, its target network, and the TD target.

    The target network is a frozen copy. It is saved and moved with this module, but is not among
    its `parameters()`, and stays in evaluation mode.

    Args:
        network: Any module from `n` observations to action values `[n, actions]`.
        gamma: The discount for one step.
        double: Whether the network chooses the next action, and the target network only values it.
        loss: How a TD error counts: "huber" or "mse".
        conservatism: The weight of CQL's penalty (Kumar et al., 2020), for learning from a log.
        observation_key: Where a batch has its observations, and under "next" those that follow.
        terminated_key: Where, under "next", it says that the next observation is terminal, if
            not in "terminated". An n-step batch needs it: see docs/reference/nn.md.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        gamma: float = 0.99,
        double: bool = False,
        loss: Literal["huber", "mse"] = "huber",
        conservatism: float = 0.0,
        observation_key: Key = "observation",
        terminated_key: Key | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= gamma <= 1:
            raise UserError(f"gamma must be from 0 to 1, not {gamma}")
        if loss not in ("huber", "mse"):
            raise UserError(f'loss must be "huber" or "mse", not {loss!r}')
        if not conservatism >= 0:
            raise UserError(f"conservatism must be at least 0, not {conservatism}")
        if any(map(nn.parameter.is_lazy, network.parameters())):
            raise UserError("the network has lazy layers: run it once, so that it can be copied")
        self.network = network
        self.target_network = stop_training(copy.deepcopy(network).requires_grad_(False))
        # Not `self.double`, which is the method that casts a module to float64.
        self.gamma, self.is_double, self.loss, self.conservatism = gamma, double, loss, conservatism
        self.observation_key, self.terminated_key = observation_key, terminated_key

    def read(
        self, batch: TensorDictBase, weight: Tensor | None = None, ratio: Tensor | None = None
    ) -> TransitionBatch:
        """Check a batch with TorchRL's keys, and flatten it. A row weighs `weight * ratio`."""
        keys = self.observation_key, self.terminated_key
        return read_transitions(batch, weight, ratio, self.gamma, *keys)

    @torch.no_grad()
    def td_target(self, rows: TransitionBatch) -> Tensor:
        """Return r + gamma V(s') for each row, or r alone where the episode terminated."""
        next_q = choosing_q = outputs_of(self.target_network, rows.next_observation)
        if self.is_double:
            choosing_q = frozen_outputs_of(self.network, rows.next_observation)
        next_action = among_legal(choosing_q, allowed_by(rows.next_action_mask, next_q)).argmax(1)
        next_value = next_q.gather(1, next_action[:, None])[:, 0]
        td_target = rows.reward + torch.where(rows.terminated, 0, rows.discount * next_value)
        # Half precision would round a small reward away.
        return td_target.to(torch.promote_types(next_q.dtype, torch.float32))

    def td_loss(self, q_values: Tensor, rows: TransitionBatch) -> Tensor:
        """Return the mean weighted loss between Q(s, a) and the TD target."""
        td_target = self.td_target(rows)
        action = action_indices(rows.action, q_values.shape[1])
        q_taken = q_values.gather(1, action[:, None])[:, 0].to(td_target.dtype)
        write_td_errors(rows.origin, td_target - q_taken)
        criterion = functional.huber_loss if self.loss == "huber" else functional.mse_loss
        losses = criterion(q_taken, td_target, reduction="none")
        return (rows.weight.to(losses.dtype) * losses).mean()

    def conservative_penalty(self, q_values: Tensor, rows: TransitionBatch) -> Tensor:
        """Return `conservatism` times the mean of logsumexp Q(s, .) - Q(s, a).

        With an action mask, the sum is over the legal actions and the one that was taken.
        """
        if not self.conservatism:
            return q_values.new_zeros(())
        action = action_indices(rows.action, q_values.shape[1])
        if (legal := allowed_by(rows.action_mask, q_values)) is not None:
            q_values = among_legal(q_values, legal.scatter(1, action[:, None], True))
        return self.conservatism * functional.cross_entropy(q_values, action)

    def sync_target_network(self, tau: float = 1.0) -> None:
        """Copy the network into the target network, or with `tau` move it only part of the way."""
        follow(self.target_network, self.network, tau)

    def _target(self) -> nn.Module:
        return self.target_network


class DQNLoss(TDLoss):
    """DQN's loss on a batch with TorchRL's keys. It takes the arguments of `TDLoss`.

    Call `sync_target_network` every so many updates.
    """

    def forward(self, batch: TensorDictBase, weight: Tensor | None = None) -> Tensor:
        """Return the loss. `weight` has one for each transition, in place of "priority_weight"."""
        rows = self.read(batch, weight)
        q_values = outputs_of(self.network, rows.observation)
        return self.td_loss(q_values, rows) + self.conservative_penalty(q_values, rows)
