"""Behaviour cloning and IQL as off-policy algorithms. They learn from a log alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trl_unlearn.agents.nn.encoded import Architecture
from trl_unlearn.agents.offline.learner import OfflineLearner, OfflineSettings
from trl_unlearn.agents.offline.networks import OfflineNetworks
from trl_unlearn.agents.offline.policy import ContinuousPolicy, DiscretePolicy
from trl_unlearn.configs.off_policy import LayersSection
from trl_unlearn.configs.offline import BcConfig, IqlConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.records import Batch
from trl_unlearn.core.state import State
from trl_unlearn.methods.off_policy.algorithms import OffPolicyAlgorithm
from trl_unlearn.methods.rl.networks import build_features
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.ops.bellman import action_value
from trl_unlearn.training.update_schedule import NEVER, UpdateSchedule

# The updates that share their TD targets, and the most features in one member's rows for them.
UPDATES_PER_PHASE, FLOATS_PER_PASS = 25, 2**20


class Bc(OffPolicyAlgorithm[OfflineNetworks]):
    """An actor that predicts the logged action, discrete or continuous."""

    title = "behaviour-cloning"

    def describe(self, config: BcConfig, codecs: Codecs) -> State:
        return {"network": config.network.model_dump()}

    def networks(
        self, model: State, seeds: Sequence[int], user_objects: UserObjects, device: torch.device
    ) -> OfflineNetworks:
        network = LayersSection.model_validate(model["network"])
        codecs = Codecs.from_description(model["spaces"])
        return OfflineNetworks(
            Architecture(
                codecs.observations, network.hidden, user_objects.network_factory(network)
            ),
            build_features(model, codecs.observations, len(seeds)),
            codecs.actions,
            seeds,
            model.get("beta"),
            network.layer_norm,
        ).to(device)

    def start_weights(self, networks: OfflineNetworks, member: int) -> list[dict[str, Tensor]]:
        return [networks.member_weights(member)]

    def schedule(self, config: Any, codecs: Codecs) -> UpdateSchedule:
        every = min(UPDATES_PER_PHASE, config.snapshot_every)
        floats = codecs.observations.feature_count * config.batch_size
        return UpdateSchedule(
            warmup=0,
            train_every=every,
            target_every=NEVER,
            updates=every,
            updates_per_pass=max(1, FLOATS_PER_PASS // floats),
            batch_size=config.batch_size,
            buffer_size=0,
            n_step=config.value_of("iql.n_step") or 1,
            arrivals=config.arrivals,
        )

    def learner(self, config: Any, networks: OfflineNetworks, *, offline: bool) -> OfflineLearner:
        own = [config.iql.expectile] if networks.critic else []
        return OfflineLearner(networks, OfflineSettings(config.lr, config.weight_decay, *own))

    def policy(self, networks: OfflineNetworks, codecs: Codecs, *, training: bool) -> Policy:
        """Return the ensemble's: no shard ever acts alone."""
        return self.ensemble_policy(networks, codecs, networks.members)

    def ensemble_policy(self, networks: OfflineNetworks, codecs: Codecs, members: int) -> Policy:
        return ContinuousPolicy(networks) if networks.action_units else DiscretePolicy(networks)

    def exploration(
        self, config: Any, policy: Policy, codecs: Codecs, steps: int, *, in_source: bool
    ) -> None:
        return None

    @torch.no_grad()
    def td_errors(self, networks: OfflineNetworks, rows: Batch) -> Tensor:
        """Return the root of the actor's loss, which is what these agents remember of a row."""
        outputs: Tensor = networks.actor(networks.features(rows.observation))
        if not (units := networks.action_units):
            return (-action_value(outputs.log_softmax(-1), rows.action)).sqrt()
        errors = outputs[..., : rows.action.shape[-1]] - units.scaled(rows.action)
        return errors.square().mean(-1).sqrt()


class Iql(Bc):
    """The same, with a critic that weighs the logged actions by their advantages."""

    title = "IQL"

    def describe(self, config: IqlConfig, codecs: Codecs) -> State:  # type: ignore[override]
        return {"network": config.network.model_dump(), "beta": config.iql.beta}
