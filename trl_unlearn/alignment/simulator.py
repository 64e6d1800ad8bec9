"""Asks a copy of the source what it would have done in the target's place."""

import logging
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.records import Steps
from trl_unlearn.core.rewards import one_reward
from trl_unlearn.envs.settable import HOOK, own_method, setter_of

logger = logging.getLogger(__name__)

# The user's own functions, as methods of the source or of a wrapper. Each takes rows of arrays.
REWARD_HOOK, ENDING_HOOK = "reward_of", "ends_at"
ARGUMENTS = {HOOK: 1, REWARD_HOOK: 3, ENDING_HOOK: 1}


class Simulator:
    """A spare copy of a source environment, with any hooks that it has. `key` is its config key."""

    def __init__(self, env: gym.Env[Any, Any], codecs: Codecs, key: str, gamma: float) -> None:
        self._env, self._codecs, self.key, self._gamma = env, codecs, key, gamma
        self._set, self.has_own_setter = setter_of(env), own_method(env, HOOK, 1) is not None
        for name, arguments in ARGUMENTS.items():
            is_named = env.has_wrapper_attr(name) and callable(env.get_wrapper_attr(name))
            if is_named and not own_method(env, name, arguments):
                logger.warning(
                    "%s: %s is not used: a hook takes %d argument(s)", key, name, arguments
                )
        self.may_be_set = self._set is not None
        self.reward_of = self._checked(REWARD_HOOK, float)
        self.ends_at = self._checked(ENDING_HOOK, bool)

    def _checked(self, name: str, kind: type) -> Callable[..., Array] | None:
        if (hook := own_method(self._env, name, ARGUMENTS[name])) is None:
            return None

        def call(*columns: Array) -> Array:
            answers: Array = np.asarray(hook(*columns), kind)
            if answers.shape != (len(columns[0]),) or not np.isfinite(answers).all():
                raise UserError(
                    f"{self.key}: {name} gets many steps at once, one in each row, and should "
                    "return one finite value for each"
                )
            return answers

        return call

    @property
    def has_hooks(self) -> bool:
        return bool(self.has_own_setter or self.reward_of or self.ends_at)

    def answers(self, asked: Steps, seed: int) -> Steps:
        """Take each row's action from its observation. The result depends on no earlier call."""
        assert self._set is not None
        codec, decode = self._codecs.observations, self._codecs.actions.decode
        reached, rewards, ends = [], [], []
        self._env.reset(seed=seed)
        for observation, action in zip(asked.observation, asked.action.tolist(), strict=True):
            self._set(observation[: codec.size].copy())
            seen, reward, terminated, truncated, _ = self._env.step(decode(action))
            reached.append(codec.encode(seen))
            rewards.append(one_reward(reward))
            ends.append(terminated)
            if terminated or truncated:
                self._env.reset()
        return asked._replace(
            reward=np.array(rewards, float),
            discount=self._gamma * ~np.array(ends, bool),
            next_observation=np.array(reached),
        )
