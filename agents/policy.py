"""Acting on a Q-network."""

from typing import Any

import torch

from trl_unlearn.agents.networks import QNetwork
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.spaces import Codecs


class GreedyPolicy:
    """Every member at once, on encoded observations `[members, n, size]`."""

    def __init__(self, network: QNetwork, device: torch.device) -> None:
        self._network, self._device = network, device

    def q_values(self, observations: Array) -> Array:
        with torch.no_grad():
            rows = torch.from_numpy(observations).to(self._device)
            q_values: Array = self._network(self._network.features(rows)).cpu().numpy()
        return q_values

    def act(self, observations: Array) -> Array:
        actions: Array = self.q_values(observations).argmax(-1)
        return actions


class Agent:
    """A trained agent, as `trl_unlearn.load` returns it."""

    def __init__(self, policy: GreedyPolicy, codecs: Codecs) -> None:
        self._policy, self._codecs = policy, codecs

    def q_values(self, observation: Any) -> Array:
        """The value of each action, in the action space's order."""
        row = self._codecs.observations.encode(observation)
        q_values: Array = self._policy.q_values(row[None, None])[0, 0]
        return q_values

    def act(self, observation: Any) -> Any:
        """The greedy action for one observation, each as the environment has them."""
        return self._codecs.actions.decode(int(self.q_values(observation).argmax()))
