"""Every member's actor, twin critics and temperature."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trl_unlearn.agents.nn.encoded import Architecture
from trl_unlearn.agents.nn.ensemble import MemberMlp, MemberNetwork
from trl_unlearn.agents.nn.features import Features, Standardised
from trl_unlearn.agents.nn.networks import CorrectionShape, NetworkFactory, perceptrons
from trl_unlearn.agents.nn.units import ScaledNetworks, Units
from trl_unlearn.core.codecs import BoxCodec, ObservationCodec
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.ops.squashed import to_unit_range


def twins_of(member: int) -> slice:
    """Return the places of a member's two critics, on the first axis of their weights."""
    return slice(2 * member, 2 * member + 2)


def free_entries(actions: BoxCodec) -> int:
    """Count the entries of an action that can take more than one value."""
    return int((actions.high > actions.low).sum())


class TwinCritics(nn.Module):
    """Two estimates of Q for each member, each a base plus any correction.

    They read an action in [-1, 1], followed by the features. Without `corrects_actions`, the
    correction reads zeros for the action.
    """

    def __init__(
        self, base: MemberNetwork, correction: MemberMlp | None, corrects_actions: bool
    ) -> None:
        super().__init__()
        self.base, self.correction, self.corrects_actions = base, correction, corrects_actions

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Map `[members, rows, ...]` to `[members, 2, rows]`."""

        def values(network: MemberNetwork, read: Tensor) -> Tensor:
            inputs = torch.cat([read, features], -1).repeat_interleave(2, 0)
            return torch.unflatten(network.forward(inputs)[..., 0], 0, (-1, 2))

        if self.correction is None:
            return values(self.base, action)
        return values(self.base, action) + values(self.correction, action * self.corrects_actions)

    def member_weights(self, member: int) -> dict[str, Tensor]:
        stages = {"critic": self.base, "correction": self.correction}
        return {
            f"{stage}_{twin}.{name}": view
            for stage, network in stages.items()
            if network is not None
            for twin in (0, 1)
            for name, view in network.member_weights(2 * member + twin).items()
        }


class ActorCritic(ScaledNetworks):
    """All of SAC's networks. Inside them, actions are in [-1, 1] and rewards are scaled.

    The actor's outputs are the Gaussian's means, followed by its log standard deviations.
    `log_temperature` is that of the temperature over its first value. An action has `size` entries
    here: those whose bounds are equal are left out, since a critic never sees them vary.
    """

    def __init__(
        self,
        features: Features | Standardised | Units,
        actor: MemberNetwork,
        critics: TwinCritics,
        actions: BoxCodec,
        seeds: Sequence[int],
    ) -> None:
        super().__init__(features)
        self.actor, self.critics, self.seeds = actor, critics, seeds
        self.log_temperature = nn.ParameterList([torch.zeros(len(seeds), 1)])
        low, high = torch.tensor(actions.low), torch.tensor(actions.high)
        dtype, is_free = getattr(torch, actions.dtype.name), high > low
        self.centre = nn.Buffer(((high + low) / 2).to(dtype))
        self.reach = nn.Buffer(((high - low) / 2).to(dtype))
        self.size, self.has_fixed = free_entries(actions), not is_free.all()
        # The environment's entries that vary, and each entry's place among those.
        self.free = nn.Buffer(is_free.nonzero()[:, 0].clone())
        self.places = nn.Buffer((is_free.cumsum(0) - 1).clamp(min=0))

    def best_action(self, features: Tensor) -> Tensor:
        """Return the squashed mean, in [-1, 1]."""
        return self.actor.forward(features)[..., : self.size].tanh()

    def scaled_actions(self, action: Tensor) -> Tensor:
        scaled = to_unit_range(action, self.centre, self.reach).float()
        return scaled[..., self.free] if self.has_fixed else scaled

    def in_env_units(self, action: Tensor) -> Tensor:
        return self.centre + self.reach * (action[..., self.places] if self.has_fixed else action)

    def member_weights(self, member: int) -> dict[str, Tensor]:
        scaling = (
            {} if isinstance(self.features, Features) else self.features.member_weights(member)
        )
        return {
            **{f"features.{name}": view for name, view in scaling.items()},
            **{f"actor.{name}": view for name, view in self.actor.member_weights(member).items()},
            **self.critics.member_weights(member),
            "log_temperature": self.log_temperature[0].detach()[member],
        }


def build_actor_critic(
    observations: ObservationCodec,
    actions: BoxCodec,
    seeds: Sequence[int],
    features: Features | Standardised | Units,
    *,
    hidden: Sequence[int],
    layer_norm: bool = False,
    correction: CorrectionShape | None = None,
    factory: NetworkFactory | None = None,
) -> ActorCritic:
    """Build a member for each seed, on the CPU, so that a seed starts alike on every device."""
    size, width = free_entries(actions), observations.feature_count
    layers = Architecture(observations, hidden, factory)
    twins, small = [derive_seed(seed, f"critic {twin}") for seed in seeds for twin in (0, 1)], None
    if correction:  # Until the target says otherwise, the source is taken to be right.
        widths = [size + width, *correction.hidden, 1]
        small = perceptrons(widths, twins, "correction", starting_at_zero=True)
    per_action = bool(correction and correction.per_action)
    critics = TwinCritics(layers.build(twins, "sac", size, 1, layer_norm), small, per_action)
    actor = layers.build(seeds, "sac", 0, 2 * size, False)
    return ActorCritic(features, actor, critics, actions, seeds)
