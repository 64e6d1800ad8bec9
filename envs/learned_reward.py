"""A wrapper that replaces an environment's reward with a reward model's score."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import flatten
from gymnasium.utils import RecordConstructorArgs

Features = Callable[[Any, Any, Any], Any]


def step_width(env: gym.Env[Any, Any], kind: str) -> int:
    observed, acted = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
    widths = {"next_observation": observed, "observation_action": observed + acted}
    if kind not in widths:
        raise ValueError(f"features should be {', '.join(widths)} or a function, not {kind!r}")
    return widths[kind]


def step_features(
    env: gym.Env[Any, Any], kind: str, observation: Any, action: Any, reached: Any
) -> Any:
    if kind == "next_observation":
        return flatten(env.observation_space, reached)
    parts: Any = flatten(env.observation_space, observation), flatten(env.action_space, action)
    return np.concatenate(parts)


class LearnedReward(gym.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Rewards each step with `model.score`, and moves the original to `info["task_reward"]`.

    `features` is the model's input: the flattened `next_observation`; `observation_action`, the two
    flattened and joined; or a function of `(observation, action, next_observation)` that returns a
    row of features or a text.
    """

    def __init__(
        self, env: gym.Env[Any, Any], model: Any, features: str | Features = "next_observation"
    ) -> None:
        RecordConstructorArgs.__init__(self, model=model, features=features, _disable_deepcopy=True)
        gym.Wrapper.__init__(self, env)
        if not hasattr(model, "score"):
            raise ValueError(f"model should be a reward model, not {type(model).__name__}")
        self._model, self._features, self._observation = model, features, np.empty(0)
        if not callable(features):
            model.score(np.zeros((1, step_width(env, features))))  # Fails early on a wrong width.

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._observation = copy.deepcopy(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reached, task_reward, terminated, truncated, info = self.env.step(action)
        reward = float(self._model.score([self._read(action, reached)])[0])
        self._observation = copy.deepcopy(reached)  # An environment may reuse its array.
        return reached, reward, terminated, truncated, info | {"task_reward": task_reward}

    def _read(self, action: Any, reached: Any) -> Any:
        if callable(self._features):
            return self._features(self._observation, action, reached)
        return step_features(self, self._features, self._observation, action, reached)
