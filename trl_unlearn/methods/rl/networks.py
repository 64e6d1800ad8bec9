"""Reads a stored model, describes an agent's network, and builds one from that description."""

from collections.abc import Sequence

import torch

from trl_unlearn.agents.mentor.gate import Gate, GatedPolicy
from trl_unlearn.agents.mentor.hedge import VotingPolicy
from trl_unlearn.agents.nn.networks import CorrectionShape, MemberQNetwork, build_q_network
from trl_unlearn.agents.policy import AveragedPolicy, GreedyPolicy
from trl_unlearn.configs.dqn import DqnConfig, NetworkSection
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.personal import ROWS_APART, personal_parts
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.core.state import State, as_arrays, copy_into
from trl_unlearn.methods.noisy.encoder import build_codes
from trl_unlearn.methods.planner.model import shipped_policy
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.noisy_counts.codes import TablePolicy
from trl_unlearn.ops.slabs import Cover
from trl_unlearn.store.model_files import load_model
from trl_unlearn.store.opening import read_model
from trl_unlearn.store.run_folder import RunFolder


def read_whole_model(folder: RunFolder) -> State:
    """Read a run's or an export's model, with the parts that a run keeps under private/."""
    read_model(folder, tensors=False)  # It says why, if there is no model yet.
    return load_model(folder)


def personal_contents(model: State) -> list[str]:
    """Describe the people's rows that a whole model cannot work without. Most have none."""
    return list(model.get(ROWS_APART) or personal_parts(model))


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


def averaged_policy(
    model: State, user_objects: UserObjects, device: torch.device
) -> AveragedPolicy:
    shards = list(model["shards"].values())
    network = build_network(model, [0] * len(shards), user_objects)
    for member, weights in enumerate(shards):
        copy_into(network.member_weights(member), weights)
    return AveragedPolicy(network.to(device), len(shards), device)


def load_policy(
    folder: RunFolder, user_objects: UserObjects, device: torch.device
) -> tuple[Policy, Codecs]:
    """Load an agent's policy, under any gate that it has, so its action may be `ASK`."""
    return policy_of(read_whole_model(folder), user_objects, device)


def policy_of(
    model: State, user_objects: UserObjects, device: torch.device
) -> tuple[Policy, Codecs]:
    """As `load_policy`, from a whole model that is already read."""
    codecs = Codecs.from_description(model["spaces"])
    policy = _ungated(model, user_objects, device)
    if "gate" in model:
        policy = GatedPolicy(policy, [Gate(**as_arrays(model["gate"]))], model["substitutes"])
    return policy, codecs


def _ungated(model: State, user_objects: UserObjects, device: torch.device) -> Policy:
    if "shards" in model:
        return averaged_policy(model, user_objects, device)
    if "stages" in model:
        return shipped_policy(model)
    if model["method"] == "hedge":
        arrays = as_arrays(model["weights"])
        return VotingPolicy(Cover(*map(arrays.pop, Cover._fields)), arrays["claims"][None])
    if model["method"] == "noisy":
        codes, weights = build_codes(model, 0, user_objects, device)
        copy_into(weights, model["encoder"])
        return TablePolicy(codes, model["q"].numpy().copy())
    network = build_network(model, [0], user_objects)
    copy_into(network.member_weights(0), model["weights"])
    return GreedyPolicy(network.to(device), device)
