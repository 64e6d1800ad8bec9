"""Restricts any policy that has action values to the legal actions."""

import math

import numpy as np
from torch import Tensor

from trl_unlearn.agents.mentor.gate import GatedPolicy
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import ActionLogits, ActionValues, Array, Policy
from trl_unlearn.core.masks import legal_actions
from trl_unlearn.core.policy_module import PolicyModule, module_of


class MaskedPolicy(ActionValues):
    """Gives illegal actions the value -inf. The inner policy sees no appended mask."""

    def __init__(self, values: ActionValues, codec: ObservationCodec) -> None:
        self.values, self._size, self._mask = values, codec.size, codec.mask

    def q_values(self, observations: Array, step: int = 0) -> Array:
        q_values = self.values.q_values(observations[..., : self._size].copy(), step)
        return np.where(legal_actions(observations[..., self._mask]), q_values, -np.inf)

    def module(self) -> PolicyModule:
        return MaskedModule(module_of(self.values), self._size, self._mask)


class MaskedModule(PolicyModule):
    """A `MaskedPolicy` in torch."""

    def __init__(self, policy: PolicyModule, size: int, mask: slice | None) -> None:
        super().__init__()
        self.policy, self.horizon, self._size, self._mask = policy, policy.horizon, size, mask

    def q_values(self, rows: Tensor, step: Tensor) -> Tensor:
        q_values = self.policy.q_values(rows[:, : self._size], step)
        return q_values.where(legal_actions(rows[:, self._mask]), -math.inf)


def masked(policy: Policy, codec: ObservationCodec) -> Policy:
    """Return the policy under the mask in `codec`'s rows, if they have one, and any gate on top."""
    if codec.mask is None:
        return policy
    if isinstance(policy, GatedPolicy):
        return GatedPolicy(masked(policy.policy, codec), policy.gates, policy.substitutes)
    if not isinstance(policy, ActionValues):
        raise UserError("an action mask needs a policy with a value for each action")
    return MaskedPolicy(policy, codec)


def unmasked(policy: Policy) -> Policy:
    return unmasked(policy.values) if isinstance(policy, MaskedPolicy) else policy


def logits_of(policy: Policy) -> ActionValues:
    """Return the policy, if its `q_values` are the logits of its chances."""
    if not (isinstance(policy, ActionValues) and isinstance(unmasked(policy), ActionLogits)):
        raise UserError("this agent has no probabilities: only bc and iql do, for discrete actions")
    return policy


class SamplingPolicy:
    """Draws each action from a policy's probabilities."""

    def __init__(self, policy: Policy, rng: np.random.Generator) -> None:
        self._logits, self._rng = logits_of(policy), rng

    def act(self, observations: Array, step: int = 0) -> Array:
        logits = self._logits.q_values(observations, step)
        actions: Array = (logits + self._rng.gumbel(size=logits.shape)).argmax(-1)
        return actions
