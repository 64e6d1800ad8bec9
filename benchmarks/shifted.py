"""Wrappers that make the alignment benchmarks' targets and misleading sources."""

import gymnasium as gym
import numpy as np


class Backwards(gym.ActionWrapper):
    """A motor that is wired backwards: the discrete actions are taken in reverse order."""

    def action(self, action):
        return self.action_space.n - 1 - action  # type: ignore[attr-defined]


class RandomSource(gym.Wrapper):
    """An unrelated task: it pays a fixed random function of the state, and ignores the action."""

    def __init__(self, env):
        super().__init__(env)
        self._weights = np.random.default_rng(0).normal(size=env.observation_space.shape)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.action_space.seed(seed)
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        observation, _, *rest = self.env.step(self.action_space.sample())
        return observation, float(np.sin(self._weights @ observation)), *rest
