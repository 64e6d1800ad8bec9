"""A wrapper that pays what a reward model gives."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import flatten
from gymnasium.utils import RecordConstructorArgs

Features = Callable[[Any, Any, Any], Any]


class LearnedReward(gym.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """The task's own reward moves to `info["task_reward"]`.

    `features` is what the model reads: the flattened `next_observation`; `observation_action`,
    the two flattened and joined; or a function of `(observation, action, next_observation)` that
    gives a row of features or a text.
    """

    def __init__(
        self, env: gym.Env[Any, Any], model: Any, features: str | Features = "next_observation"
    ) -> None:
        RecordConstructorArgs.__init__(self, model=model, features=features, _disable_deepcopy=True)
        gym.Wrapper.__init__(self, env)
        if not hasattr(model, "score"):
            raise ValueError(f"model should be a reward model, not a {type(model).__name__}")
        self._model, self._features, self._observation = model, features, np.empty(0)
        if not callable(features):
            observed, acted = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
            widths = {"next_observation": observed, "observation_action": observed + acted}
            if features not in widths:
                raise ValueError(
                    f"features should be {', '.join(widths)} or a function, not {features!r}"
                )
            model.score(np.zeros((1, widths[features])))  # A model that does not fit says so now.

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._observation = copy.deepcopy(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reached, task_reward, terminated, truncated, info = self.env.step(action)
        reward = float(self._model.score([self._read(action, reached)])[0])
        self._observation = copy.deepcopy(reached)  # An environment may overwrite its own.
        return reached, reward, terminated, truncated, info | {"task_reward": task_reward}

    def _read(self, action: Any, reached: Any) -> Any:
        if callable(self._features):
            return self._features(self._observation, action, reached)
        if self._features == "next_observation":
            return flatten(self.observation_space, reached)
        parts: Any = (
            flatten(self.observation_space, self._observation),
            flatten(self.action_space, action),
        )
        return np.concatenate(parts)
