"""The frozen encoder of a noisy learner, which sees no person's data."""

import numpy as np
import torch
from torch import nn

from trl_unlearn.agents.mentor.prototypes import Prototypes, fit_prototypes
from trl_unlearn.agents.nn.features import Features
from trl_unlearn.agents.nn.networks import Expert, MemberQNetwork, NetworkFactory, users_base
from trl_unlearn.agents.nn.units import Units
from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.configs.noisy import NoisyConfig, OwnEncoderSection
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.people import source_visit
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.noisy_counts.codes import Codes, SoftCodes, StateCodes
from trl_unlearn.noisy_counts.episodes import Episodes, Player
from trl_unlearn.noisy_counts.ucb import EPISODES_AT_ONCE


def build_codes(
    description: State, seed: int, user_objects: UserObjects, device: torch.device
) -> tuple[Codes, State]:
    """Return the state codes, and the live weights of their encoder if they have one."""
    codec = Codecs.from_description(description["spaces"]).observations
    if description["codes"] is None:
        return StateCodes(codec), {}
    own = user_objects.network_factory(OwnEncoderSection.model_validate(description["network"]))
    factory: NetworkFactory = own or Prototypes

    def trainable(shape: tuple[int, ...], outputs: int) -> nn.Module:
        """Unfreeze the user's module. It is never trained, but `users_base` refuses frozen ones."""
        return factory(shape, outputs).requires_grad_()

    base = users_base(trainable, codec, description["codes"], [seed])
    features = Units(codec, 1) if "units" in description else Features(codec)
    network = MemberQNetwork(features, [Expert(base, None, dueling=False)], 1).to(device)
    weights = base.member_weights(0) | _weights_of(features)
    return SoftCodes(GreedyPolicy(network), description["codes"]), weights


def _weights_of(features: Features | Units) -> dict[str, torch.Tensor]:
    own = features.member_weights(0) if isinstance(features, Units) else {}
    return {f"features.{name}": view for name, view in own.items()}


def play_at_random(
    config: NoisyConfig, seed: int, codecs: Codecs, player: Player, rng: np.random.Generator
) -> Episodes:
    """Play `encoder.episodes` episodes that belong to no one, with random actions."""
    count = config.encoder.episodes
    episodes = Episodes.empty(count, config.planner.horizon, codecs.observations)
    for first in range(0, count, EPISODES_AT_ONCE):
        places = range(first, min(count, first + EPISODES_AT_ONCE))
        player.play(
            [source_visit(seed, 0, place) for place in places],
            lambda _step, live, _seen: rng.integers(codecs.actions.count, size=len(live)),
            episodes.between(places.start, places.stop),
        )
    return episodes


def fit_encoder(
    config: NoisyConfig,
    codecs: Codecs,
    episodes: Episodes,
    rng: np.random.Generator,
    weights: State,
) -> None:
    """Fit the built-in encoder's `weights` to the states of random play."""
    assert config.encoder.codes is not None
    seen = episodes.observations[np.arange(config.planner.horizon + 1) <= episodes.lengths[:, None]]
    features: Features | Units = Features(codecs.observations)
    if config.standardise:
        features = Units(codecs.observations, 1)
        features.fit_inputs(0, seen)
        features.reward_scale.fill_(1)  # Logits have no units.
    points = features(torch.from_numpy(seen[None]))[0].numpy()
    fitted = fit_prototypes(points, config.encoder.codes, config.encoder.sharpness, rng)
    copy_into(weights, fitted | _weights_of(features))
