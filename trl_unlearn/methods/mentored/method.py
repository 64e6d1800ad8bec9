"""The two methods that learn from a mentor's answers: a network, and exponential weights."""

from collections.abc import Iterable

import torch

from trl_unlearn.agents.mentor.hedge import VotingPolicy
from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.configs.mentored import ImitationConfig
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.state import State, as_arrays, copy_into
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.mentored.building import build_imitation
from trl_unlearn.methods.rl.card import gate_parts
from trl_unlearn.methods.rl.method import AgentMethod
from trl_unlearn.methods.rl.networks import build_network
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.ops.slabs import Cover
from trl_unlearn.training.runner import Setup

SLABS = "where the mentor's answers lie along each direction of its cover"


class ImitationMethod(AgentMethod[ImitationConfig]):
    """`method: mentored`: a network that predicts the mentor's action."""

    title = "Agent that imitates a mentor"

    def build(self, context: Context[ImitationConfig]) -> Setup:
        return build_imitation(context)

    def policy(self, model: State, user_objects: UserObjects, device: torch.device) -> Policy:
        network = build_network(model, [0], user_objects)
        copy_into(network.member_weights(0), model["weights"])
        return GreedyPolicy(network.to(device), device)


class HedgeMethod(AgentMethod[ImitationConfig]):
    """`method: hedge`: the paper's exponential weights over a cover of slabs."""

    title = "Agent that learned from a mentor by exponential weights"

    def build(self, context: Context[ImitationConfig]) -> Setup:
        return build_imitation(context)

    def policy(self, model: State, user_objects: UserObjects, device: torch.device) -> Policy:
        arrays = as_arrays(model["weights"])
        return VotingPolicy(Cover(*map(arrays.pop, Cover._fields)), arrays["claims"][None])

    def personal_parts(self, model: State) -> Iterable[PersonalPart]:
        return [*gate_parts(model), (SLABS, ("weights", "claims"))]
