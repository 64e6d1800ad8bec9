"""The learner that DQN and RWT-DQN share, which differ only in their rule for one update."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trl_unlearn.agents.nn.cnn import BoardEncoder
from trl_unlearn.agents.nn.ensemble import padded
from trl_unlearn.agents.nn.networks import MemberQNetwork, of_expert
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.core.graphs import Graphed
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.masks import legal_actions
from trl_unlearn.core.records import Batch, Weighted
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.bellman import (
    action_value,
    among_legal,
    double_q_value,
    dueling_backward,
    on_action,
    td_target,
)

# What the target network reads at once, so that many members' layers stay in the cache.
ROWS_PER_BLOCK, BOARDS_PER_BLOCK = 512, 32
# The metrics that are shown in the units of the rewards. Losses stay as the optimiser sees them.
VALUE_TAGS = ("train/q_value", "train/correction_size")


class Minibatch(NamedTuple):
    """The rows of one update, `[members, rows]`. A TD target is `r + discount * V(s')`.

    Q(s, a) is linear in a network's outputs, with these `coefficients`, `[members, rows, outputs]`.
    `legal` has the action masks of the rows' states, in a task with masks.
    """

    features: Tensor
    action: Tensor
    coefficients: Tensor
    td_target: Tensor
    weight: Tensor | None = None
    legal: Tensor | None = None


class TargetNetwork:
    """A frozen copy of the online Q-network, which `sync` brings up to date."""

    def __init__(self, online: MemberQNetwork, double: bool) -> None:
        self._online, self._double = online, double
        self._frozen = copy.deepcopy(online).requires_grad_(False)
        has_boards = any(isinstance(each, BoardEncoder) for each in online.modules())
        self._block = BOARDS_PER_BLOCK if has_boards and online.trust.is_cpu else ROWS_PER_BLOCK

    @torch.no_grad()
    def sync(self) -> None:
        paired = zip(self._frozen.parameters(), self._online.parameters(), strict=True)
        for frozen, online in paired:
            frozen.copy_(online)
        self._frozen.trust.copy_(self._online.trust)

    def minibatches(
        self, batch: Batch, updates: int, weight: Tensor | None = None
    ) -> Iterator[Minibatch]:
        """Split `batch` evenly among the updates, and add the TD targets.

        The target network does not change during a phase, so one pass of it serves every update.
        Double DQN's choice of action does change, so it is made as each minibatch is taken.
        """
        features = padded(self._online.features(batch.observation))
        next_features = padded(self._online.features(batch.next_observation))
        blocks = next_features.split(self._block, 1)
        next_q = torch.cat([self._frozen.forward(block) for block in blocks], 1)

        def split(*columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
            return zip(*(column.chunk(updates, dim=1) for column in columns), strict=True)

        def masks(rows: Tensor) -> Tensor | None:
            place = self._online.features.mask
            return None if place is None else legal_actions(rows[..., place])

        def shares(column: Tensor | None) -> Sequence[Tensor | None]:
            return [None] * updates if column is None else column.chunk(updates, dim=1)

        def double_value(inputs: Tensor, target_q: Tensor, legal: Tensor | None) -> Tensor:
            return double_q_value(among_legal(self._online.forward(inputs), legal), target_q)

        targets: Iterable[Tensor]
        rewards = self._online.scaled_rewards(batch.reward)
        next_legal = masks(batch.next_observation)
        if self._double:
            parts = split(rewards, batch.discount, next_features, next_q)
            targets = (
                td_target(reward, discount, double_value(inputs, target_q, legal))
                for (reward, discount, inputs, target_q), legal in zip(
                    parts, shares(next_legal), strict=True
                )
            )
        else:
            next_value = among_legal(next_q, next_legal).amax(-1)
            targets = td_target(rewards, batch.discount, next_value).chunk(updates, dim=1)
        coefficients = on_action(torch.ones_like(rewards), batch.action, next_q.shape[-1])
        if self._online.experts[0].dueling:
            coefficients = dueling_backward(coefficients)
        rows, weights = split(features, batch.action, coefficients), shares(weight)
        for (inputs, action, own), target, own_weight, legal in zip(
            rows, targets, weights, shares(masks(batch.observation)), strict=True
        ):
            yield Minibatch(inputs, action, own, target, own_weight, legal)

    def member_state(self, member: int) -> State:
        return self._frozen.member_weights(member)

    def load_member_state(self, member: int, state: State) -> None:
        copy_into(self.member_state(member), state)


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
        means = {tag: torch.stack([m[tag] for m in metrics], 1).mean(-1) for tag in metrics[0]}
        values = (tag for tag in means if tag.startswith(VALUE_TAGS))
        return means | {tag: self._network.in_users_units(means[tag]) for tag in values}

    @torch.no_grad()
    def errors(self, rows: Batch) -> Array:
        (batch,) = self._target_network.minibatches(rows, 1)
        errors = [
            action_value(expert(batch.features), batch.action) - batch.td_target
            for expert in self._network.experts
        ]
        return self._network.in_users_units(torch.stack(errors, -1)).cpu().numpy()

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
