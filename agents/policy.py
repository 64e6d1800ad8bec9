"""Policies that act greedily on a Q-network."""

import torch
from torch import Tensor

from trl_unlearn.agents.nn.networks import MemberQNetwork
from trl_unlearn.agents.nn.quick import QuickPerceptron, quick_perceptron
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import ActionValues, Array
from trl_unlearn.core.policy_module import PolicyModule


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
    """Acts through a `QuickPerceptron`."""

    def __init__(self, network: MemberQNetwork, perceptron: QuickPerceptron) -> None:
        super().__init__(network)
        self._perceptron, self._first = perceptron, int(network.experts[0].dueling)

    def act(self, observations: Array, step: int = 0) -> Array:
        # Advantages, which follow a dueling network's state value, rank the actions as Q does.
        actions: Array = self._perceptron(observations)[..., self._first :].argmax(-1)
        return actions


def training_policy(network: MemberQNetwork, codec: ObservationCodec) -> GreedyPolicy:
    """Return the fastest greedy policy for this network. It may not be thread-safe."""
    quick = quick_perceptron(network.experts[0].perceptron, network.features, codec)
    return QuickPolicy(network, quick) if quick else GreedyPolicy(network)


class AveragedPolicy(GreedyPolicy):
    """One agent, `[1, n, size]`, that acts on the mean of its members' Q."""

    def q_values(self, observations: Array, step: int = 0) -> Array:
        for_each_member = observations.repeat(len(self.network.trust), 0)
        mean: Array = super().q_values(for_each_member).mean(0, keepdims=True)
        return mean
