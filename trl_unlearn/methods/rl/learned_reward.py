"""An agent's own environment, and the reward model that may pay for its steps there."""

from contextlib import ExitStack
from typing import Any

import gymnasium as gym

from trl_unlearn.api.loading import load
from trl_unlearn.configs.agents import AgentConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.envs.learned_reward import LearnedReward
from trl_unlearn.envs.making import EnvMaker
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.methods.user_objects import UserObjects


def open_targets(config: AgentConfig, user_objects: UserObjects, cleanup: ExitStack) -> EnvFactory:
    targets, reward = EnvFactory(user_objects.target_maker(config), "env", cleanup), config.reward
    if reward.run is None:
        return targets

    def paid() -> gym.Env[Any, Any]:
        return LearnedReward(targets.factory(), model, reward.features)

    try:
        model = load(reward.run)
        targets.for_training = EnvFactory(EnvMaker(paid, is_uniform=False), "env", cleanup)
    except ValueError as error:
        raise UserError(f"reward.run, on the {reward.features} of env: {error}") from error
    return targets
