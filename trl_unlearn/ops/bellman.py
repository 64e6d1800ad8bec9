"""TD targets. Leading axes are free; the last holds actions, or a window of steps."""

import torch
from torch import Tensor


def action_value(q_values: Tensor, action: Tensor) -> Tensor:
    return q_values.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def on_action(values: Tensor, action: Tensor, actions: int) -> Tensor:
    """Scatter `values` to the actions taken, among zeros: the backward pass of `action_value`."""
    blank = values.new_zeros(*values.shape, actions)
    return blank.scatter_(-1, action.unsqueeze(-1), values.unsqueeze(-1))


def among_legal(q_values: Tensor, legal: Tensor | None) -> Tensor:
    """Return the values with -inf for each illegal action, which no maximum then picks."""
    return q_values if legal is None else q_values.where(legal, -torch.inf)


def double_q_value(choosing_q: Tensor, valuing_q: Tensor) -> Tensor:
    """Return one estimate's value of the action that another picks. This curbs overestimation."""
    return action_value(valuing_q, choosing_q.argmax(-1))


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    return torch.addcmul(reward, discount, next_value)


def n_step_return(
    rewards: Tensor, terminated: Tensor, valid: Tensor, gamma: float
) -> tuple[Tensor, Tensor]:
    """Return the discounted reward over a window's valid prefix, and the discount after it.

    Only termination makes that discount zero: after a time limit the future still has value.
    """
    total = torch.zeros_like(rewards[..., 0])
    discount = torch.ones_like(total)
    for offset in range(rewards.shape[-1]):
        counted = valid[..., offset]
        total = torch.where(counted, total + discount * rewards[..., offset], total)
        discount = torch.where(counted, discount * gamma * ~terminated[..., offset], discount)
    return total, discount


def dueling_q(heads: Tensor) -> Tensor:
    """Return Q from a state value, in the first column, and the advantages in the rest."""
    value, advantage = heads[..., :1], heads[..., 1:]
    return value + advantage - advantage.mean(-1, keepdim=True)


def dueling_backward(gradient: Tensor) -> Tensor:
    """Return the gradient at the heads of `dueling_q`, given that at its output."""
    total = gradient.sum(-1, keepdim=True)
    return torch.cat([total, gradient - total / gradient.shape[-1]], -1)
