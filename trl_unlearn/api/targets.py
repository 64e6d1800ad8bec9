"""An agent's own environment, and the reward model that may pay for its steps there."""

from contextlib import ExitStack
from typing import Any

import gymnasium as gym

from trl_unlearn.api.environments import Copies
from trl_unlearn.api.loading import load
from trl_unlearn.api.provided import Provided
from trl_unlearn.configs.agents import AgentConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.envs.learned_reward import LearnedReward
from trl_unlearn.envs.making import EnvFactory


def open_targets(config: AgentConfig, provided: Provided, cleanup: ExitStack) -> Copies:
    targets, reward = Copies(provided.target_factory(config), "env", cleanup), config.reward
    if reward.run is None:
        return targets

    def paid() -> gym.Env[Any, Any]:
        return LearnedReward(targets.factory(), model, reward.features)

    try:
        model = load(reward.run)
        targets.for_training = Copies(EnvFactory(paid, is_uniform=False), "env", cleanup)
    except ValueError as error:
        raise UserError(f"reward.run, on the {reward.features} of env: {error}") from error
    return targets
