"""DQN's update. Given source rows as well it pools them, as if they came from the target."""

import torch
from torch import Tensor

from trl_unlearn.agents.networks import QNetwork
from trl_unlearn.agents.optimiser import MemberAdam
from trl_unlearn.agents.targets import Minibatch
from trl_unlearn.ops.bellman import action_value
from trl_unlearn.ops.losses import LossKind, conservative_penalty, regression_loss


class DqnUpdate:
    def __init__(
        self,
        network: QNetwork,
        *,
        lr: float,
        max_norm: float,
        loss: LossKind,
        conservatism: float = 0.0,
    ) -> None:
        self._network, self._loss, self._conservatism = network, loss, conservatism
        self.optimisers = {"base": MemberAdam(network, lr, max_norm)}

    def __call__(self, target: Minibatch, source: Minibatch | None) -> dict[str, Tensor]:
        rows = target
        if source is not None:
            rows = Minibatch(*(torch.cat(pair, 1) for pair in zip(target, source, strict=True)))

        q_values = self._network(rows.features)
        q_taken = action_value(q_values, rows.action)
        objective = loss = regression_loss(q_taken, rows.label, self._loss)
        if self._conservatism:
            objective = loss + self._conservatism * conservative_penalty(q_values, rows.action)
        gradient_norm = self.optimisers["base"].descend(objective)
        return {
            "train/loss": loss.detach(),
            "train/gradient_norm": gradient_norm,
            "train/q_value": q_taken.detach().mean(-1),
        }
