"""The learner that DQN and RWT-DQN share, which differ only in their rule for one update."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from trl_unlearn.agents.nn.networks import MemberQNetwork, of_expert
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.agents.targets import Minibatch, TargetNetwork
from trl_unlearn.core.graphs import Graphed
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.records import Batch, Weighted
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.bellman import action_value


class UpdateRule(Protocol):
    """One gradient step of an algorithm, with the optimisers that it uses."""

    @property
    def optimisers(self) -> Mapping[str, MemberAdam]: ...

    def __call__(self, target: Minibatch, sources: Sequence[Minibatch]) -> dict[str, Tensor]:
        """Take one gradient step, and return metrics by tag, each `[members, rows or 1]`."""


class EachExpert:
    """Applies each expert's own rule: one for each source, and any last one without a source."""

    def __init__(self, rules: Sequence[UpdateRule]) -> None:
        self._rules = rules
        self.optimisers = {
            of_expert(name, at): adam
            for at, rule in enumerate(rules)
            for name, adam in rule.optimisers.items()
        }

    def __call__(self, target: Minibatch, sources: Sequence[Minibatch]) -> dict[str, Tensor]:
        metrics = self._rules[0](target, sources[:1])
        for at, rule in enumerate(self._rules[1:], 1):
            name = f"source_{at}" if at < len(sources) else "target_only"
            own = rule(target, sources[at : at + 1])
            metrics |= {f"{tag}/{name}": values for tag, values in own.items()}
        return metrics


class QLearner:
    """Computes TD targets with a target network, and applies `rule` to each minibatch."""

    def __init__(
        self, network: MemberQNetwork, rule: UpdateRule, double: bool, graphs: bool = False
    ) -> None:
        self._network, self._rule = network, rule
        self._target_network = TargetNetwork(network, double)
        self._run = Graphed(self._update, network.trust.device) if graphs else self._update

    def update(self, target: Batch, sources: Sequence[Weighted], updates: int) -> dict[str, Tensor]:
        return self._run(target, sources, updates)

    @torch.inference_mode()
    def _update(
        self, target: Batch, sources: Sequence[Weighted], updates: int
    ) -> dict[str, Tensor]:
        targets = self._target_network.minibatches(target, updates)
        others = [
            self._target_network.minibatches(rows, updates, weight) for rows, weight in sources
        ]
        metrics = [self._rule(ours, theirs) for ours, *theirs in zip(targets, *others, strict=True)]
        return {tag: torch.stack([each[tag] for each in metrics], 1).mean(-1) for tag in metrics[0]}

    @torch.no_grad()
    def errors(self, rows: Batch) -> Array:
        (batch,) = self._target_network.minibatches(rows, 1)
        errors = [
            action_value(expert(batch.features), batch.action) - batch.td_target
            for expert in self._network.experts
        ]
        return torch.stack(errors, -1).cpu().numpy()

    def trust(self, weights: Array) -> None:
        self._network.trust.copy_(torch.from_numpy(weights))

    def sync_target_network(self) -> None:
        self._target_network.sync()

    def weights(self, member: int) -> dict[str, Tensor]:
        return self._network.member_weights(member)

    def member_state(self, member: int) -> State:
        optimisers = self._rule.optimisers.items()
        return {
            "weights": self.weights(member),
            "target_network": self._target_network.member_state(member),
            "optimisers": {name: adam.member_state(member) for name, adam in optimisers},
        }

    def load_member_state(self, member: int, state: State) -> None:
        copy_into(self.weights(member), state["weights"])
        self._target_network.load_member_state(member, state["target_network"])
        for name, adam in self._rule.optimisers.items():
            adam.load_member_state(member, state["optimisers"][name])
