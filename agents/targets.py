"""The target network, and the TD targets that it gives to the updates of one phase."""

import copy
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trl_unlearn.agents.nn.ensemble import padded
from trl_unlearn.agents.nn.networks import MemberQNetwork
from trl_unlearn.core.records import Batch
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.bellman import double_q_value, td_target

# What the target network reads at once, so that many members' layers stay in the cache.
ROWS_PER_BLOCK = 512


class Minibatch(NamedTuple):
    """The rows of one update, `[members, rows]`. A TD target is `r + discount * V(s')`."""

    features: Tensor
    action: Tensor
    td_target: Tensor
    weight: Tensor | None = None


class TargetNetwork:
    """A frozen copy of the online Q-network, which `sync` brings up to date."""

    def __init__(self, online: MemberQNetwork, double: bool) -> None:
        self._online, self._double = online, double
        self._frozen = copy.deepcopy(online).requires_grad_(False)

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
        blocks = next_features.split(ROWS_PER_BLOCK, 1)
        next_q = torch.cat([self._frozen.forward(block) for block in blocks], 1)

        def split(*columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
            return zip(*(column.chunk(updates, dim=1) for column in columns), strict=True)

        targets: Iterable[Tensor]
        if self._double:
            targets = (
                td_target(reward, discount, double_q_value(self._online.forward(inputs), target_q))
                for reward, discount, inputs, target_q in split(
                    batch.reward, batch.discount, next_features, next_q
                )
            )
        else:
            targets = td_target(batch.reward, batch.discount, next_q.amax(-1)).chunk(updates, dim=1)
        weights = [None] * updates if weight is None else weight.chunk(updates, dim=1)
        rows = split(features, batch.action)
        for (inputs, action), target, own_weight in zip(rows, targets, weights, strict=True):
            yield Minibatch(inputs, action, target, own_weight)

    def member_state(self, member: int) -> State:
        return self._frozen.member_weights(member)

    def load_member_state(self, member: int, state: State) -> None:
        copy_into(self.member_state(member), state)
