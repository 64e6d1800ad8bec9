"""What an off-policy algorithm provides, and the table of those that exist.

Online training, transfer, shards and the gate know an algorithm through this protocol alone.
"""

import pkgutil
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from trl_unlearn.agents.nn.features import Features, Standardised
from trl_unlearn.agents.nn.units import Units
from trl_unlearn.configs.off_policy import OffPolicyConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Learner, Policy
from trl_unlearn.core.records import Batch
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.rollout.exploration import Exploration
from trl_unlearn.training import devices
from trl_unlearn.training.update_schedule import UpdateSchedule

# By `config.algorithm`, which is also the name of the algorithm's own section of the config.
ALGORITHMS = {
    "dqn": "trl_unlearn.methods.off_policy.dqn:Dqn",
    "sac": "trl_unlearn.methods.off_policy.sac:Sac",
    "bc": "trl_unlearn.methods.off_policy.offline:Bc",
    "iql": "trl_unlearn.methods.off_policy.offline:Iql",
}
# That of a stored model which names none.
FIRST_ALGORITHM = "dqn"

LABELS = {
    "align": "aligned {}",
    "rwt": "RWT-{}",
    "pool": "pooled {}",
    "darc": "DARC",
    "finetune": "fine-tuned {}",
}


class MemberNetworks(Protocol):
    """All of an algorithm's networks, for several members that never affect each other's bits."""

    @property
    def features(self) -> Features | Standardised | Units:
        """What reads the observations, from `build_features`. The trainer fits any `Units`."""

    def member_weights(self, member: int) -> dict[str, Tensor]:
        """Return live views of all that a model file holds of one member."""


Networks = TypeVar("Networks", bound=MemberNetworks)


class OffPolicyAlgorithm(Protocol[Networks]):
    """Makes the parts of one algorithm. It keeps no state. `title` is its name in messages.

    Raise `rounding` when its update comes to round differently within one version of the package.
    """

    title: str
    rounding: int = 0

    def describe(self, config: Any, codecs: Codecs) -> State:
        """Return the JSON values that `networks` needs, or refuse the spaces or `transfer.mode`.

        Those under `network` must match a start's. Say nothing about training, so that equal
        weights make equal files.
        """

    def networks(
        self, model: State, seeds: Sequence[int], user_objects: UserObjects, device: torch.device
    ) -> Networks:
        """Build the networks that `model` describes, with a member initialised from each seed."""

    def start_weights(self, networks: Networks, member: int) -> list[dict[str, Tensor]]:
        """Return live views of each part that begins as a copy of the pretrained weights.

        Without transfer there is one such part, and that is what pretraining keeps.
        """

    def schedule(self, config: Any, codecs: Codecs) -> UpdateSchedule: ...

    def learner(self, config: Any, networks: Networks, *, offline: bool) -> Learner:
        """Return what updates the networks. If `offline`, the target's rows are a fixed log."""

    def policy(self, networks: Networks, codecs: Codecs, *, training: bool) -> Policy:
        """Return each member's own policy. In `training`, only one thread calls it."""

    def ensemble_policy(self, networks: Networks, codecs: Codecs, members: int) -> Policy:
        """Return the policy of one agent, `[1, n, size]`, that combines these shards."""

    def exploration(
        self, config: Any, policy: Any, codecs: Codecs, steps: int, *, in_source: bool
    ) -> Exploration | None:
        """Return how the training `policy` explores over a member's `steps`, if it ever acts."""

    def td_errors(self, networks: Networks, rows: Batch) -> Tensor:
        """Return each member's TD errors, `[members, rows]`, for the audit's membership test."""


def algorithm_named(name: str) -> OffPolicyAlgorithm[Any]:
    if name not in ALGORITHMS:
        raise UserError(f"there is no algorithm {name!r}: this release has {', '.join(ALGORITHMS)}")
    algorithm: OffPolicyAlgorithm[Any] = pkgutil.resolve_name(ALGORITHMS[name])()
    return algorithm


def algorithm_of(model: State) -> OffPolicyAlgorithm[Any]:
    return algorithm_named(model.get("algorithm", FIRST_ALGORITHM))


def describe_model(config: OffPolicyConfig, codecs: Codecs) -> State:
    """Return all that a model file holds besides weights, and from which networks are built."""
    named = {} if config.algorithm == FIRST_ALGORITHM else {"algorithm": config.algorithm}
    own = algorithm_named(config.algorithm).describe(config, codecs)
    if config.standardise:
        own["units"] = {"inputs": config.value_of("data.standardise") is not False}
    return {"method": config.method, **named, "spaces": codecs.description, **own}


def load_networks(
    model: State, weights: Sequence[State], user_objects: UserObjects, device: torch.device
) -> Any:
    """Build the networks that `model` describes, with a member for each set of `weights`."""
    networks = algorithm_of(model).networks(model, [0] * len(weights), user_objects, device)
    for member, own in enumerate(weights):
        copy_into(networks.member_weights(member), own)
    return networks


def policy_in(model: State, user_objects: UserObjects, device: torch.device) -> Policy:
    """Return the policy of a model that has one set of weights."""
    networks = load_networks(model, [model["weights"]], user_objects, device)
    codecs = Codecs.from_description(model["spaces"])
    return algorithm_of(model).policy(networks, codecs, training=False)


def label_of(config: OffPolicyConfig) -> str:
    """Return the progress bar's name for the algorithm with its kind of transfer."""
    return LABELS.get(config.transfer.mode, "{}").format(algorithm_named(config.algorithm).title)


def arithmetic(config: OffPolicyConfig, device: torch.device) -> State:
    """Describe all that decides how this process rounds, which a run that forgets records."""
    rounding = algorithm_named(config.algorithm).rounding
    return (
        ({"rounding": rounding} if rounding else {})
        | {
            "device": device.type,
            "processor": torch.cpu.get_capabilities().get("cpu_name"),
            "threads": torch.get_num_threads(),
            "batched": bool(config.speed.batched),
            "versions": devices.library_versions(),
        }
        | (_on_a_gpu(config, device) if devices.is_a_gpu(device) else {})
    )


def _on_a_gpu(config: OffPolicyConfig, device: torch.device) -> State:
    return {
        "processor": torch.cuda.get_device_name(device),
        "cudnn": torch.backends.cudnn.version(),
        "matmul": torch.backends.cuda.matmul.fp32_precision,
        # A user's own network may have an operation with no deterministic kernel.
        "deterministic": config.repeats_itself and config.network.module is None,
    }


def repeats_its_bits(here: State) -> bool:
    """Return whether a member gets the same bits whenever it trains with this `arithmetic`."""
    is_plain = here["device"] == "cpu" or here.get("deterministic", False)
    return bool(is_plain and here["threads"] == 1)
