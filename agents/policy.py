"""Policies that act greedily on a Q-network."""

import functools

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.agents.nn.ensemble import MemberMlp, padded
from trl_unlearn.agents.nn.features import Standardised
from trl_unlearn.agents.nn.manual_backward import Pass
from trl_unlearn.agents.nn.networks import MemberQNetwork
from trl_unlearn.agents.nn.units import InputScale
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import ActionValues, Array
from trl_unlearn.core.policy_module import PolicyModule
from trl_unlearn.ops.scaling import compressed


class GreedyPolicy(ActionValues):
    """Takes each member's best action, on encoded observations `[members, n, size]`."""

    def __init__(self, network: MemberQNetwork) -> None:
        self.network, self._device = network, network.trust.device

    def choose(self, rows: Tensor) -> Tensor:
        """Act with nothing leaving the device."""
        return self.network.q_values(rows).argmax(-1)

    def q_values(self, observations: Array, step: int = 0) -> Array:
        with torch.inference_mode():
            q_values = self.network.q_values(torch.from_numpy(observations).to(self._device))
        array: Array = q_values.cpu().numpy()
        return array

    def module(self) -> PolicyModule:
        return GreedyModule(self.network)


class GreedyModule(PolicyModule):
    """Acts on the mean Q of a network's members, which are shards if there are several."""

    def __init__(self, network: MemberQNetwork) -> None:
        super().__init__()
        self.network = network

    def q_values(self, rows: Tensor, step: Tensor) -> Tensor:
        each = rows.expand(len(self.network.trust), -1, -1)
        return self.network.q_values(each).mean(0)


class QuickPolicy(GreedyPolicy):
    """Acts in reused buffers, without making a tensor: for one MLP on numbers, on the CPU."""

    def __init__(self, network: MemberQNetwork, perceptron: MemberMlp) -> None:
        super().__init__(network)
        self._ready = functools.cache(functools.partial(self._prepare, perceptron))
        units = network.units if network.units and network.units.has_inputs else None
        self._scaling = units and [units.get_buffer(name).numpy() for name in InputScale._fields]

    @torch.inference_mode(False)
    def _prepare(
        self, perceptron: MemberMlp, shape: tuple[int, ...]
    ) -> tuple[Pass, Tensor, Array, Array]:
        own, inputs = Pass(perceptron, shape[1]), padded(torch.zeros(shape))
        # Advantages, which follow a dueling network's state value, rank the actions as Q does.
        ranked = own.outputs.numpy()[..., int(self.network.experts[0].dueling) :]
        return own, inputs, inputs.numpy()[..., : shape[2]], ranked

    def act(self, observations: Array, step: int = 0) -> Array:
        own, inputs, written, q_values = self._ready(observations.shape)
        if self._scaling:
            mean, factor, low, high, compression = self._scaling
            observations = np.minimum(np.maximum((observations - mean) * factor, low), high)
            if np.count_nonzero(compression):
                observations = compressed(observations, compression)
        written[:] = observations
        own.forward(inputs)
        actions: Array = q_values.argmax(-1)
        return actions


def training_policy(network: MemberQNetwork, codec: ObservationCodec) -> GreedyPolicy:
    """Return the fastest greedy policy for this network. It may not be thread-safe."""
    perceptron, device = network.experts[0].perceptron, network.trust.device
    is_plain = codec.is_numeric and all(leaf.scale == 1 for leaf in codec.leaves)
    if (
        perceptron
        and is_plain
        and not isinstance(network.features, Standardised)
        and device.type == "cpu"
    ):
        return QuickPolicy(network, perceptron)
    return GreedyPolicy(network)


class AveragedPolicy(GreedyPolicy):
    """One agent, `[1, n, size]`, that acts on the mean of its members' Q."""

    def q_values(self, observations: Array, step: int = 0) -> Array:
        for_each_member = observations.repeat(len(self.network.trust), 0)
        mean: Array = super().q_values(for_each_member).mean(0, keepdims=True)
        return mean
