"""Describes an agent's Q-network, and builds one from that description."""

from collections.abc import Sequence

import torch

from trl_unlearn.agents.nn.networks import CorrectionShape, MemberQNetwork, build_q_network
from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.configs.dqn import DqnConfig, NetworkSection
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.methods.user_objects import UserObjects


def describe_model(config: DqnConfig, codecs: Codecs) -> State:
    """Nothing about training, so that equal weights make equal files."""
    transfer = config.transfer
    shape = transfer.correction.model_dump(include=set(CorrectionShape._fields))
    description = {
        "method": config.method,
        "spaces": codecs.description,
        "network": config.network.model_dump(),
        "correction": shape if transfer.mode == "rwt" else None,
    }
    if transfer.mode == "rwt" and (transfer.guard or len(transfer.used) > 1):
        description["experts"] = {"sources": len(transfer.used), "guarded": transfer.guard}
    return description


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


def greedy_policy(model: State, user_objects: UserObjects, device: torch.device) -> GreedyPolicy:
    network = build_network(model, [0], user_objects)
    copy_into(network.member_weights(0), model["weights"])
    return GreedyPolicy(network.to(device), device)
