"""Every member's actor and, for IQL, its critic."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trl_unlearn.agents.nn.encoded import Architecture
from trl_unlearn.agents.nn.ensemble import MemberNetwork, trainable
from trl_unlearn.agents.nn.features import Features, Standardised
from trl_unlearn.agents.nn.units import ScaledNetworks, Units
from trl_unlearn.core.codecs import ActionCodec

# A value is the sum of many rewards, which a new network's outputs would take long to reach.
VALUE_GAIN = 10.0


class ActionUnits(nn.Module):
    """Each member's centre, spread and range of continuous actions, `[members, 1, size]`.

    They come from its own rows, since bounds from the whole log would tie every shard to everyone.
    """

    def __init__(self, members: int, size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.centre, self.spread, self.low, self.high = (
            nn.Buffer(torch.zeros(members, 1, size, dtype=dtype)) for _ in range(4)
        )

    def scaled(self, action: Tensor) -> Tensor:
        within = action.clamp(self.low, self.high)
        return ((within - self.centre) / self.spread.where(self.spread > 0, torch.inf)).float()

    def unscaled(self, scores: Tensor) -> Tensor:
        return (self.centre + self.spread * scores).clamp(self.low, self.high)


class Critic(nn.Module):
    """IQL's Q as a state's value plus an action's advantage, both of scaled rewards.

    Apart, the small gaps between actions are not lost in the value's errors. After the value, the
    network gives each discrete action's advantage, or else a parabola around the cloned action.
    `scale` is a logged action's typical advantage, for each of which it weighs e^`beta` times more.
    """

    def __init__(self, network: MemberNetwork, members: int, beta: float) -> None:
        super().__init__()
        self.network, self.beta, self.scale = network, beta, nn.Buffer(torch.zeros(members, 1))
        for last_layer in trainable(network)[-2:]:  # The gain would magnify its noise.
            nn.init.zeros_(last_layer)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.split(self.network.forward(features))

    @staticmethod
    def split(outputs: Tensor) -> tuple[Tensor, Tensor]:
        return VALUE_GAIN * outputs[..., 0], outputs[..., 1:]


class OfflineNetworks(ScaledNetworks):
    """An actor that clones the log and, with IQL's `beta`, a critic.

    For discrete actions, the actor gives logits. For continuous ones it gives the mean and then the
    mean absolute deviation, both in `action_units`.
    """

    def __init__(
        self,
        layers: Architecture,
        features: Features | Standardised | Units,
        actions: ActionCodec,
        seeds: Sequence[int],
        beta: float | None,
        layer_norm: bool,
    ) -> None:
        super().__init__(features)
        self.members = len(seeds)
        self.action_units = self.critic = None
        if actions.is_discrete:
            outputs = advantages = actions.count
        else:
            (size,) = actions.shape
            outputs, advantages = 2 * size, 1 + 2 * size
            self.action_units = ActionUnits(len(seeds), size, getattr(torch, actions.dtype.name))
        self.actor = layers.build(seeds, "actor", 0, outputs, False)
        if beta is not None:
            network = layers.build(seeds, "critic", 0, 1 + advantages, layer_norm)
            self.critic = Critic(network, len(seeds), beta)

    @property
    def device(self) -> torch.device:
        return next(self.actor.parameters()).device

    @property
    def trained(self) -> dict[str, MemberNetwork]:
        return {"actor": self.actor} | ({"critic": self.critic.network} if self.critic else {})

    def member_weights(self, member: int) -> dict[str, Tensor]:
        parts = {name: each.member_weights(member) for name, each in self.trained.items()}
        if not isinstance(self.features, Features):
            parts["features"] = self.features.member_weights(member)
        if self.action_units:
            parts["actions"] = {
                name: each[member, 0] for name, each in self.action_units.named_buffers()
            }
        if self.critic:
            parts["advantage"] = {"scale": self.critic.scale[member]}
        return {f"{part}.{name}": view for part, own in parts.items() for name, view in own.items()}
