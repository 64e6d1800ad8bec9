"""How shards of clones act together. IQL departs from cloning as far as its shards agree."""

import math

import torch
from torch import Tensor

from trl_unlearn.agents.offline.networks import OfflineNetworks
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import ActionLogits, Array
from trl_unlearn.core.policy_module import PolicyModule
from trl_unlearn.ops.offline import agreed_mean, sharpness, tilted_logits, tilted_shift


class LogitsModule(PolicyModule):
    """The clone's chances, each times its action's advantage weight.

    With discrete actions, that is exactly what IQL's weighted regression would approach.
    """

    def __init__(self, networks: OfflineNetworks) -> None:
        super().__init__()
        self.networks = networks

    def q_values(self, rows: Tensor, step: Tensor | None = None) -> Tensor:
        networks = self.networks
        features = networks.features(rows.expand(networks.members, -1, -1))
        logits: Tensor = networks.actor(features).mean(0)
        if not (critic := networks.critic):
            return logits
        advantages = networks.in_users_units(critic(features)[1])
        gains = advantages - (advantages * logits.softmax(-1)).sum(-1, keepdim=True)
        weight = sharpness(networks.in_users_units(critic.scale).mean(), critic.beta)
        return tilted_logits(logits, weight * agreed_mean(gains))

    def critic_values(self, rows: Tensor) -> Tensor:
        networks = self.networks
        if not (critic := networks.critic):
            raise UserError("this agent clones its log, and has no values: see its `probabilities`")
        features = networks.features(rows.expand(networks.members, -1, -1))
        value, advantages = critic(features)
        return networks.in_users_units(value[..., None] + advantages).mean(0)


class MeanActionModule(PolicyModule):
    """The mean of the clone's Gaussian, times the advantage weight of each action."""

    def __init__(self, networks: OfflineNetworks) -> None:
        super().__init__()
        self.networks = networks

    def forward(self, rows: Tensor, step: Tensor | None = None) -> Tensor:
        networks, units = self.networks, self.networks.action_units
        assert units is not None
        features = networks.features(rows.expand(networks.members, -1, -1))
        mean, deviation = networks.actor(features).chunk(2, -1)
        action = (cloned := units.unscaled(mean)).mean(0)
        if critic := networks.critic:
            parabola = networks.in_users_units(critic(features)[1])
            slope, curvature = parabola[..., 1:].chunk(2, -1)
            per_unit = 1 / units.spread.where(units.spread > 0, torch.inf)
            slope = (slope - curvature * (action - cloned) * per_unit) * per_unit
            weight = sharpness(networks.in_users_units(critic.scale).mean(), critic.beta)
            action = action + tilted_shift(
                (deviation.clamp(min=0) * units.spread).mean(0) * math.sqrt(math.pi / 2),
                weight * agreed_mean(slope),
                weight * (curvature * per_unit.square()).mean(0),
            )
        return action.clamp(units.low.amin(0), units.high.amax(0))


class DiscretePolicy(ActionLogits):
    """One agent, `[1, n, size]`, whose members are shards."""

    def __init__(self, networks: OfflineNetworks) -> None:
        self._module, self._device = LogitsModule(networks), networks.device

    @torch.inference_mode()
    def q_values(self, observations: Array, step: int = 0) -> Array:
        rows = torch.from_numpy(observations[0]).to(self._device)
        return self._module.q_values(rows).cpu().numpy()[None]

    @torch.inference_mode()
    def critic_values(self, observations: Array) -> Array:
        rows = torch.from_numpy(observations[0]).to(self._device)
        return self._module.critic_values(rows).cpu().numpy()[None]

    def module(self) -> PolicyModule:
        return self._module


class ContinuousPolicy:
    """One agent, `[1, n, size]`, whose members are shards."""

    def __init__(self, networks: OfflineNetworks) -> None:
        self._module, self._device = MeanActionModule(networks), networks.device

    @torch.inference_mode()
    def act(self, observations: Array, step: int = 0) -> Array:
        rows = torch.from_numpy(observations[0]).to(self._device)
        return self._module.forward(rows).cpu().numpy()[None]

    def module(self) -> PolicyModule:
        return self._module
