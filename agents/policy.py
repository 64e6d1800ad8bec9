"""Acting on a Q-network."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.agents.mentor.gate import GatedPolicy
from trl_unlearn.agents.nn.ensemble import MemberMlp, padded
from trl_unlearn.agents.nn.features import Features
from trl_unlearn.agents.nn.manual_backward import Pass
from trl_unlearn.agents.nn.networks import MemberQNetwork
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import ASK, Array, Policy
from trl_unlearn.core.spaces import Codecs, ObservationCodec


class GreedyPolicy:
    """Every member at once, on encoded observations `[members, n, size]`."""

    def __init__(self, network: MemberQNetwork, device: torch.device) -> None:
        self.network, self._device = network, device

    def _q_values(self, rows: Tensor) -> Tensor:
        return self.network.forward(self.network.features.forward(rows))

    def choose(self, rows: Tensor) -> Tensor:
        """As `act`, with nothing leaving the device."""
        return self._q_values(rows).argmax(-1)

    def q_values(self, observations: Array, step: int = 0) -> Array:
        with torch.inference_mode():
            q_values = self._q_values(torch.from_numpy(observations).to(self._device))
        array: Array = q_values.cpu().numpy()
        return array

    def act(self, observations: Array, step: int = 0) -> Array:
        actions: Array = self.q_values(observations).argmax(-1)
        return actions


class QuickPolicy(GreedyPolicy):
    """For one perceptron on plain numbers, on the CPU: it acts without making a tensor."""

    def __init__(self, network: MemberQNetwork, perceptron: MemberMlp) -> None:
        super().__init__(network, torch.device("cpu"))
        self._ready = functools.cache(functools.partial(self._prepare, perceptron))

    @staticmethod
    @torch.inference_mode(False)
    def _prepare(
        perceptron: MemberMlp, shape: tuple[int, ...]
    ) -> tuple[Pass, Tensor, Array, Array]:
        own, inputs = Pass(perceptron, shape[1]), padded(torch.zeros(shape))
        return own, inputs, inputs.numpy()[..., : shape[2]], own.outputs.numpy()

    def act(self, observations: Array, step: int = 0) -> Array:
        own, inputs, written, q_values = self._ready(observations.shape)
        written[:] = observations
        own.forward(inputs)
        actions: Array = q_values.argmax(-1)
        return actions


def training_policy(network: MemberQNetwork, codec: ObservationCodec) -> GreedyPolicy:
    """It is not for two threads at once."""
    perceptron, device = network.experts[0].perceptron, network.trust.device
    is_plain = codec.is_numeric and all(leaf.scale == 1 for leaf in codec.leaves)
    if perceptron and is_plain and isinstance(network.features, Features) and device.type == "cpu":
        return QuickPolicy(network, perceptron)
    return GreedyPolicy(network, device)


class AveragedPolicy(GreedyPolicy):
    """One agent, `[1, n, size]`, that acts on the mean of its members' Q."""

    def __init__(self, network: MemberQNetwork, members: int, device: torch.device) -> None:
        super().__init__(network, device)
        self._members = members

    def member_q_values(self, observations: Array) -> Array:
        return super().q_values(observations.repeat(self._members, 0))

    def q_values(self, observations: Array, step: int = 0) -> Array:
        mean: Array = self.member_q_values(observations).mean(0, keepdims=True)
        return mean


class Agent:
    """A trained agent, as `trl_unlearn.load` returns it.

    `step` counts from the episode's start. Only a plan for a fixed horizon heeds it.
    """

    def __init__(self, policy: Policy, codecs: Codecs) -> None:
        self._policy, self._codecs = policy, codecs

    def q_values(self, observation: Any, step: int = 0) -> Array:
        """The value of each action, in the action space's order."""
        row = self._codecs.observations.encode(observation)
        q_values: Array = self._policy.q_values(row[None, None], step)[0, 0]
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
        return self._codecs.actions.decode(int(self.q_values(observation, step).argmax()))

    def act_or_ask(self, observation: Any, step: int = 0) -> Any:
        """As `act`, but return "ask" where a gate finds the state unfamiliar or not finite."""
        codec = self._codecs.observations
        try:
            row = codec.encode(observation)
        except UserError:
            if isinstance(self._policy, GatedPolicy) and _is_not_finite(observation, codec):
                return "ask"
            raise
        action = int(self._policy.act(row[None, None], step)[0, 0])
        return "ask" if action == ASK else self._codecs.actions.decode(action)


def _is_not_finite(observation: Any, codec: ObservationCodec) -> bool:
    """Whether it has the space's shape, with a number that is NaN or too large for float32."""
    leaves = (replace(leaf, counts=None, is_bytes=False) for leaf in codec.leaves)
    try:
        values = np.concatenate([leaf.read(observation) for leaf in leaves], dtype=float)
    except (LookupError, TypeError, ValueError):
        return False
    return not (np.abs(values) <= np.finfo(np.float32).max).all()
