"""Builds a network with an output for each discrete action: for DQN, or for imitation."""

from collections.abc import Sequence

from trl_unlearn.agents.nn.features import Features, Standardised
from trl_unlearn.agents.nn.networks import CorrectionShape, MemberQNetwork, build_q_network
from trl_unlearn.agents.nn.units import Units
from trl_unlearn.configs.dqn import NetworkSection
from trl_unlearn.core.codecs import Codecs, ObservationCodec
from trl_unlearn.core.state import State
from trl_unlearn.methods.user_objects import UserObjects


def build_features(
    description: State, codec: ObservationCodec, members: int
) -> Features | Standardised | Units:
    """Return what reads the observations of the model that `description` describes."""
    if "units" in description:
        return Units(codec, members, **description["units"])
    return Standardised(codec, members) if description.get("standardised") else Features(codec)


def build_network(
    description: State, seeds: Sequence[int], user_objects: UserObjects
) -> MemberQNetwork:
    network = NetworkSection.model_validate(description["network"])
    codecs = Codecs.from_description(description["spaces"])
    return build_q_network(
        codecs,
        seeds,
        hidden=network.hidden,
        dueling=network.dueling,
        layer_norm=description["network"].get("layer_norm", False),
        usual_cnn=network.cnn == "nature",
        correction=description["correction"] and CorrectionShape(**description["correction"]),
        factory=user_objects.network_factory(network),
        features=build_features(description, codecs.observations, len(seeds)),
        **description.get("experts", {}),
    )
