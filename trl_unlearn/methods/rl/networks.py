"""Builds a network with an output for each discrete action: for DQN, or for imitation."""

from collections.abc import Sequence

from trl_unlearn.agents.nn.networks import CorrectionShape, MemberQNetwork, build_q_network
from trl_unlearn.configs.dqn import NetworkSection
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.state import State
from trl_unlearn.methods.user_objects import UserObjects


def build_network(
    description: State, seeds: Sequence[int], user_objects: UserObjects
) -> MemberQNetwork:
    network = NetworkSection.model_validate(description["network"])
    return build_q_network(
        Codecs.from_description(description["spaces"]),
        seeds,
        hidden=network.hidden,
        dueling=network.dueling,
        correction=description["correction"] and CorrectionShape(**description["correction"]),
        factory=user_objects.network_factory(network),
        standardised=description.get("standardised", False),
        **description.get("experts", {}),
    )
