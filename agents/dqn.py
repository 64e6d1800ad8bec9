"""The trainer's DQN update: the gradient of `trl_unlearn.nn.DQNLoss`, derived by hand."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trl_unlearn.agents.learner import Minibatch
from trl_unlearn.agents.nn.networks import Expert
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.ops.bellman import action_value, on_action
from trl_unlearn.ops.losses import LossKind, conservative_gradient, regression


class DqnUpdate:
    """Takes one Adam step for every member, on the target task's rows pooled with any sources'.

    Without `uses_target` it learns from the sources alone, as DARC does.
    """

    def __init__(
        self,
        network: Expert,
        *,
        lr: float,
        max_norm: float,
        loss: LossKind,
        conservatism: float = 0.0,
        weight_decay: float = 0.0,
        uses_target: bool = True,
    ) -> None:
        self._uses_target = uses_target
        self._q, self._loss, self._conservatism = network.base_vjp(), loss, conservatism
        self.optimisers = {"base": MemberAdam(network, lr, max_norm, weight_decay)}

    def __call__(self, target: Minibatch, sources: Sequence[Minibatch]) -> dict[str, Tensor]:
        rows = _pooled([target, *sources] if self._uses_target else sources)
        q_values, backward = self._q(rows.features)
        q_taken = action_value(q_values, rows.action)
        loss, gradient = regression(q_taken, rows.td_target, self._loss, rows.weight)
        gradient = on_action(gradient, rows.action, q_values.shape[-1])
        if self._conservatism:
            gradient += conservative_gradient(q_values, rows.action, self._conservatism, rows.legal)
        gradient_norm = self.optimisers["base"].step(backward(gradient))
        return {"train/loss": loss, "train/gradient_norm": gradient_norm, "train/q_value": q_taken}


def _pooled(parts: Sequence[Minibatch]) -> Minibatch:
    if len(parts) == 1:
        return parts[0]
    features, action, td_target = (
        torch.cat([getattr(part, name) for part in parts], 1) for name in Minibatch._fields[:3]
    )
    masks = [part.legal for part in parts if part.legal is not None]
    legal = torch.cat(masks, 1) if masks else None
    if all(part.weight is None for part in parts):
        return Minibatch(features, action, td_target, None, legal)
    weights = [
        torch.ones_like(part.td_target) if part.weight is None else part.weight for part in parts
    ]
    return Minibatch(features, action, td_target, torch.cat(weights, 1), legal)
