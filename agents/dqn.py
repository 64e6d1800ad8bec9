"""The trainer's DQN update: the gradient of `trl_unlearn.nn.DQNLoss`, derived by hand."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trl_unlearn.agents.learner import Minibatch
from trl_unlearn.agents.nn.manual_backward import make_vjp
from trl_unlearn.agents.nn.networks import Expert
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.ops.bellman import dueling_backward, dueling_q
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
        self._dueling, self._uses_target = network.dueling, uses_target
        self._heads, self._loss, self._conservatism = make_vjp(network.base), loss, conservatism
        self.optimisers = {"base": MemberAdam(network, lr, max_norm, weight_decay)}

    def __call__(self, target: Minibatch, sources: Sequence[Minibatch]) -> dict[str, Tensor]:
        rows = _pooled([target, *sources] if self._uses_target else sources)
        heads, backward = self._heads(rows.features)
        q_taken = torch.linalg.vecdot(heads, rows.coefficients)
        loss, gradient = regression(q_taken, rows.td_target, self._loss, rows.weight)
        gradient = rows.coefficients * gradient.unsqueeze(-1)
        if self._conservatism:
            gradient += self._conservative_gradient(heads, rows)
        gradient_norm = self.optimisers["base"].step(backward(gradient))
        return {"train/loss": loss, "train/gradient_norm": gradient_norm, "train/q_value": q_taken}

    def _conservative_gradient(self, heads: Tensor, rows: Minibatch) -> Tensor:
        q_values = dueling_q(heads) if self._dueling else heads
        gradient = conservative_gradient(q_values, rows.action, self._conservatism, rows.legal)
        return dueling_backward(gradient) if self._dueling else gradient


def _pooled(parts: Sequence[Minibatch]) -> Minibatch:
    if len(parts) == 1:
        return parts[0]
    features, action, coefficients, td_target = (
        torch.cat([getattr(part, name) for part in parts], 1) for name in Minibatch._fields[:4]
    )
    masks = [part.legal for part in parts if part.legal is not None]
    legal = torch.cat(masks, 1) if masks else None
    if all(part.weight is None for part in parts):
        return Minibatch(features, action, coefficients, td_target, None, legal)
    weights = [
        torch.ones_like(part.td_target) if part.weight is None else part.weight for part in parts
    ]
    return Minibatch(features, action, coefficients, td_target, torch.cat(weights, 1), legal)
