"""The trained agent that `trl_unlearn.load` returns."""

import copy
import functools
from dataclasses import replace
from typing import Any

import numpy as np

from trl_unlearn.agents.action_module import ActionModule
from trl_unlearn.agents.agent_module import AgentModule
from trl_unlearn.agents.mentor.gate import GatedPolicy, action_values
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import ASK, Array, Policy
from trl_unlearn.core.spaces import Codecs, ObservationCodec


class Agent:
    """A trained agent, as `trl_unlearn.load` returns it.

    `step` counts from the episode's start. Only a plan for a fixed horizon uses it.
    """

    def __init__(self, policy: Policy, codecs: Codecs) -> None:
        self._policy, self._codecs = policy, codecs

    @property
    def module(self) -> AgentModule:
        """An `nn.Module` from a batch of raw observations to actions, and a TorchRL policy.

        Each access gives a new module, which can serve an environment of its own. They share one
        copy of the weights, so moving them to another device leaves `act` as it was.
        """
        return AgentModule(self._acting).eval()

    @functools.cached_property
    def _acting(self) -> ActionModule:
        acting = copy.deepcopy(ActionModule(self._policy, self._codecs)).requires_grad_(False)
        return acting.to(next(acting.parameters(), acting.starts).device)

    def q_values(self, observation: Any, step: int = 0) -> Array:
        """Return the value of each action, in the action space's order."""
        if (values := action_values(self._policy)) is None:
            raise UserError("this agent has no action values")
        row = self._codecs.observations.encode(observation)
        q_values: Array = values.q_values(row[None, None], step)[0, 0]
        return q_values

    def act(self, observation: Any, step: int = 0, *, guess: bool = False) -> Any:
        """Return the greedy action for one observation, each as the environment has them.

        Where the agent has a gate that would ask, this raises a `UserError`. With `guess`, it
        returns the action of the highest value there, which no mentor has shown to be safe.
        """
        if not isinstance(action := self.act_or_ask(observation, step), str):
            return action
        if not guess:
            raise UserError(
                "the agent's gate allows no action for this observation, so it must ask a mentor: "
                'call act_or_ask, which returns "ask" here, or pass guess=True to act unsafely'
            )
        assert isinstance(self._policy, GatedPolicy)
        row = self._codecs.observations.encode(observation)
        proposed = self._policy.policy.act(row[None, None], step)[0, 0].tolist()
        return self._codecs.actions.decode(proposed)

    def act_or_ask(self, observation: Any, step: int = 0) -> Any:
        """Return the action, or "ask" where a gate finds the state unfamiliar or not finite."""
        codec = self._codecs.observations
        try:
            row = codec.encode(observation)
        except UserError:
            if isinstance(self._policy, GatedPolicy) and _is_not_finite(observation, codec):
                return "ask"
            raise
        action = self._policy.act(row[None, None], step)[0, 0].tolist()
        return "ask" if action == ASK else self._codecs.actions.decode(action)


def _is_not_finite(observation: Any, codec: ObservationCodec) -> bool:
    """Return whether it has the space's shape, but a NaN or a number too large for float32."""
    leaves = (replace(leaf, counts=None, is_bytes=False) for leaf in codec.leaves)
    try:
        values = np.concatenate([leaf.read(observation) for leaf in leaves], dtype=float)
    except (LookupError, TypeError, ValueError):
        return False
    return not (np.abs(values) <= np.finfo(np.float32).max).all()
