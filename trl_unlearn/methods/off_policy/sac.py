"""SAC as an off-policy algorithm. With `transfer.mode: rwt`, its critics take RWT's two stages."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.agents.nn.networks import CorrectionShape
from trl_unlearn.agents.nn.quick import quick_perceptron
from trl_unlearn.agents.sac.learner import SacLearner, SacSettings
from trl_unlearn.agents.sac.networks import ActorCritic, build_actor_critic, free_entries
from trl_unlearn.agents.sac.policy import ActorPolicy, ActorSampling, EnsemblePolicy
from trl_unlearn.configs.off_policy import LayersSection
from trl_unlearn.configs.sac import SacConfig
from trl_unlearn.core.codecs import BoxCodec, Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.records import Batch
from trl_unlearn.core.state import State
from trl_unlearn.methods.off_policy.algorithms import OffPolicyAlgorithm
from trl_unlearn.methods.rl.collectors import uses_graphs
from trl_unlearn.methods.rl.networks import build_features
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.ops.squashed import NO_BOUND
from trl_unlearn.rollout.exploration import Exploration
from trl_unlearn.training.update_schedule import NEVER, UpdateSchedule

# The most features that one member's rows have in one pass of updates.
FLOATS_PER_PASS = 2**18


class Sac(OffPolicyAlgorithm[ActorCritic]):
    """A squashed Gaussian actor and twin critics, over bounded continuous actions."""

    title, rounding = "SAC", 1

    def describe(self, config: SacConfig, codecs: Codecs) -> State:
        _bounded_actions(codecs)
        shape = config.transfer.correction.model_dump(include=set(CorrectionShape._fields))
        correction = shape if config.transfer.mode == "rwt" else None
        return {"network": config.network.model_dump(), "correction": correction}

    def networks(
        self, model: State, seeds: Sequence[int], user_objects: UserObjects, device: torch.device
    ) -> ActorCritic:
        network = LayersSection.model_validate(model["network"])
        codecs = Codecs.from_description(model["spaces"])
        return build_actor_critic(
            codecs.observations,
            _bounded_actions(codecs),
            seeds,
            build_features(model, codecs.observations, len(seeds)),
            hidden=network.hidden,
            layer_norm=network.layer_norm,
            correction=model["correction"] and CorrectionShape(**model["correction"]),
            factory=user_objects.network_factory(network),
        ).to(device)

    def start_weights(self, networks: ActorCritic, member: int) -> list[dict[str, Tensor]]:
        weights = networks.member_weights(member).items()
        return [{name: view for name, view in weights if not name.startswith("correction")}]

    def schedule(self, config: SacConfig, codecs: Codecs) -> UpdateSchedule:
        sac, floats = config.sac, codecs.observations.feature_count * config.batch_size
        return UpdateSchedule(
            warmup=sac.warmup,
            train_every=sac.train_every,
            target_every=NEVER,
            updates=sac.updates,
            updates_per_pass=max(1, min(64, FLOATS_PER_PASS // floats)),
            batch_size=config.batch_size,
            buffer_size=sac.buffer_size,
            n_step=1,
        )

    def learner(self, config: SacConfig, networks: ActorCritic, *, offline: bool) -> SacLearner:
        sac, correction = config.sac, config.transfer.correction
        settings = SacSettings(
            lr=config.lr,
            tau=sac.tau,
            temperature=sac.temperature,
            target_entropy=sac.target_entropy,
            weight_decay=config.weight_decay,
            correction_lr=correction.lr,
            shrinkage=correction.shrinkage,
            uses_target=config.transfer.mode != "darc",
        )
        return SacLearner(networks, settings, uses_graphs(config.speed, networks.centre.device))

    def policy(self, networks: ActorCritic, codecs: Codecs, *, training: bool) -> Policy:
        quick = quick_perceptron(networks.actor, networks.features, codecs.observations)
        return ActorPolicy(networks, quick if training else None)

    def ensemble_policy(self, networks: ActorCritic, codecs: Codecs, members: int) -> Policy:
        return EnsemblePolicy(networks)

    def exploration(
        self, config: SacConfig, policy: ActorPolicy, codecs: Codecs, steps: int, *, in_source: bool
    ) -> Exploration:
        warmup = 0 if config.has_start else config.sac.warmup
        least = config.transfer.exploration * in_source
        return ActorSampling(policy, lambda at: np.where(at < warmup, 1.0, least))

    @torch.no_grad()
    def td_errors(self, networks: ActorCritic, rows: Batch) -> Tensor:
        """Return the errors of the twins' mean, against the value of the most likely action."""
        features, following = map(networks.features, (rows.observation, rows.next_observation))
        q_taken = networks.critics(features, networks.scaled_actions(rows.action)).mean(1)
        next_q = networks.critics(following, networks.best_action(following)).amin(1)
        return networks.in_users_units(q_taken - rows.discount * next_q) - rows.reward


def _bounded_actions(codecs: Codecs) -> BoxCodec:
    if not isinstance(actions := codecs.actions, BoxCodec):
        raise UserError("sac needs continuous actions (a Box of floats): for these, train `dqn`")
    is_bounded = np.maximum(abs(actions.low), abs(actions.high)) < NO_BOUND
    if not is_bounded.all():
        at = int(is_bounded.argmin())
        raise UserError(
            f"sac needs bounds on every action, and entry {at} runs from {actions.low[at]:g} to "
            f"{actions.high[at]:g}: give the action space finite ones"
        )
    if not free_entries(actions):
        raise UserError("sac has nothing to choose: no entry of an action has room between bounds")
    return actions
