"""How the losses run a user's network."""

import torch
from tensordict import TensorDict
from torch import nn

from trl_unlearn.nn import DQNLoss


class Adapted(nn.Linear):
    """Merges its adapter into its weight in `eval()`, as LoRA layers may."""

    def __init__(self):
        super().__init__(4, 2)
        self.adapter, self.is_merged = nn.Parameter(torch.ones(2, 4)), False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += (-1 if mode else 1) * self.adapter.data
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, rows):
        return super().forward(rows) + (0 if self.is_merged else rows @ self.adapter.T)


def test_an_adapter_that_eval_would_merge_is_trained_and_synced():
    network, seen = Adapted(), torch.ones(3, 4)
    outcome = {"observation": seen, "reward": torch.ones(3), "terminated": torch.zeros(3) > 0}
    batch = TensorDict(observation=seen, action=torch.zeros(3).long(), next=outcome, batch_size=[3])
    loss_fn = DQNLoss(network, double=True)
    for _ in range(2):
        network.zero_grad()
        loss_fn(batch).backward()
        assert network.adapter.grad is not None
    loss_fn.sync_target_network()
    torch.testing.assert_close(loss_fn.target_network(seen), network(seen))
