"""What DQN and RWT-DQN share: a network, its slow copy, and a rule for one update."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from trl_unlearn.agents.networks import QNetwork
from trl_unlearn.agents.optimiser import MemberAdam
from trl_unlearn.agents.targets import Minibatch, TargetNetwork
from trl_unlearn.core.records import Batch
from trl_unlearn.core.state import State, copy_into


class UpdateRule(Protocol):
    @property
    def optimisers(self) -> Mapping[str, MemberAdam]: ...

    def __call__(self, target: Minibatch, source: Minibatch | None) -> dict[str, Tensor]:
        """Take one gradient step, and return a measurement of each member by tag."""


class QLearner:
    def __init__(self, network: QNetwork, rule: UpdateRule, double: bool) -> None:
        self._network, self._rule = network, rule
        self._slow = TargetNetwork(network, double)

    def update(self, target: Batch, source: Batch | None, updates: int) -> dict[str, Tensor]:
        targets = self._slow.minibatches(target, updates)
        sources = [None] * updates if source is None else self._slow.minibatches(source, updates)
        measured = [self._rule(*pair) for pair in zip(targets, sources, strict=True)]
        return {tag: torch.stack([each[tag] for each in measured], 1) for tag in measured[0]}

    def sync_target_network(self) -> None:
        self._slow.sync()

    def weights(self, member: int) -> dict[str, Tensor]:
        return self._network.member_weights(member)

    def member_state(self, member: int) -> State:
        optimisers = self._rule.optimisers.items()
        return {
            "weights": self.weights(member),
            "target_network": self._slow.member_state(member),
            "optimisers": {name: adam.member_state(member) for name, adam in optimisers},
        }

    def load_member_state(self, member: int, state: State) -> None:
        copy_into(self.weights(member), state["weights"])
        self._slow.load_member_state(member, state["target_network"])
        for name, adam in self._rule.optimisers.items():
            adam.load_member_state(member, state["optimisers"][name])
