"""DQN's update. Given source rows as well it pools them, as if they came from the target."""

import torch
from torch import Tensor

from trl_unlearn.agents.networks import QNetwork
from trl_unlearn.agents.optimiser import MemberAdam
from trl_unlearn.agents.targets import Minibatch
from trl_unlearn.ops.bellman import action_value
from trl_unlearn.ops.losses import LossKind, regression_loss


class DqnUpdate:
    def __init__(self, network: QNetwork, *, lr: float, max_norm: float, loss: LossKind) -> None:
        self._network, self._loss = network, loss
        self.optimisers = {"base": MemberAdam(network, lr, max_norm)}

    def __call__(self, target: Minibatch, source: Minibatch | None) -> dict[str, Tensor]:
        rows = target
        if source is not None:
            rows = Minibatch(*(torch.cat(pair, 1) for pair in zip(target, source, strict=True)))

        q_taken = action_value(self._network(rows.features), rows.action)
        loss = regression_loss(q_taken, rows.label, self._loss)
        gradient_norm = self.optimisers["base"].descend(loss)
        return {
            "train/loss": loss.detach(),
            "train/gradient_norm": gradient_norm,
            "train/q_value": q_taken.detach().mean(-1),
        }
