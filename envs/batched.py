"""Steps many copies of a supported environment, with its wrappers, as one array operation."""

import copy
import functools
import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.interfaces import Array
from trl_unlearn.envs.dynamics import (
    CartPoleDynamics,
    Dynamics,
    GridDynamics,
    PendulumDynamics,
    TrackDynamics,
)
from trl_unlearn.envs.grid import RandomRewardGrid
from trl_unlearn.envs.shifts import PhysicsShift, RewardShift
from trl_unlearn.envs.track import Track

# Types are matched exactly, here and for wrappers: a subclass may override `step`.
DYNAMICS: dict[type, Any] = {
    CartPoleEnv: CartPoleDynamics,
    PendulumEnv: PendulumDynamics,
    RandomRewardGrid: GridDynamics,
    Track: TrackDynamics,
}
TRANSPARENT_WRAPPERS = (OrderEnforcing, PassiveEnvChecker, PhysicsShift)
STEPS_COMPARED = 8


class BatchedEnv:
    """A stateless, vectorised `step` for `env`, with its time limit and reward shift.

    A state is `[rows, copies]`: the dynamics' rows, then the episode's step count and return so
    far. Resets are delegated to `env`, so they match the original's. A step takes `draws` random
    numbers. If it takes any, every episode has `length` steps.
    """

    def __init__(
        self, env: gym.Env[Any, Any], backend: Backend, limit: float, shift: RewardShift | None
    ) -> None:
        self.env, self.backend, self._limit, self._shift = env, backend, limit, shift
        self._dynamics: Dynamics = DYNAMICS[type(env.unwrapped)](env.unwrapped, backend)
        self.length, self.draws = min(self._dynamics.length, limit), self._dynamics.draws
        self.has_catastrophes = isinstance(env.unwrapped, Track)
        self._weights = self._bonus = None
        if shift and shift.weights is not None:
            self._weights = backend.put(shift.weights[:, None])
        if shift and shift.bonus is not None:
            self._bonus = backend.put(shift.bonus)

    def begin(self, seed: int) -> tuple[list[float], np.random.Generator]:
        """Reset `env`. Return its state, and the generator for the episode's noise."""
        self.env.reset(seed=seed)
        return self.read(0, 0.0), self.env.unwrapped.np_random

    def read(self, steps: int, total: float) -> list[float]:
        """Return the state that `env` is in."""
        return [*self._dynamics.read(), steps, total]

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return self._dynamics.noise(rng, steps)

    def observe(self, state: Any) -> Any:
        return self._dynamics.observe(state[:-2], state[-2]).T

    def catastrophes(self, state: Any, reached: Any) -> Any:
        return (reached[-3] - state[-3]) * self.has_catastrophes

    def step(self, state: Any, action: Any, noise: Any) -> tuple[Any, Any, Any, Any]:
        """Return the state reached, the reward, `terminated` and `truncated`."""
        own, time = state[:-2], state[-2]
        reached, reward, terminated = self._dynamics.step(own, time, action, noise)
        if self._shift:
            shift = self._shift.offset
            if self._weights is not None:
                seen = self.backend.cast(self._dynamics.observe(own, time), "float32")
                shift = shift + (self._weights * seen).sum(0)
            if self._bonus is not None:
                shift = shift + self._bonus[action]
            reward = self._shift.scale * reward + shift
        time = time + 1
        reached = self.backend.stack([*reached, time, state[-1] + reward])
        return reached, reward, terminated, time >= self._limit

    @functools.cached_property
    def is_exact(self) -> bool:
        """Whether stepping matches the original bit for bit, which a reordered sum would not.

        A few steps are compared too, since another release of Gymnasium may compute differently.
        """
        if self.backend.device is not None or self.has_catastrophes or self._weights is not None:
            return False
        start, rng = self.begin(0)
        state, total = np.array(start)[:, None], 0.0
        for step, noise in enumerate(self.noise(copy.deepcopy(rng), STEPS_COMPARED), 1):
            shape = self.env.action_space.shape
            action = np.full(shape, 1.7 / step, np.float32) if shape else step % 2
            _, reward, *ends, _ = self.env.step(action)
            state, _, *own_ends = self.step(state, np.array([action]), noise[:, None])
            total += float(reward)
            if state[:, 0].tolist() != self.read(step, total) or own_ends != ends:
                return False
            if any(ends):
                break
        return True


def batched_form(env: gym.Env[Any, Any], backend: Backend) -> BatchedEnv | None:
    limit, shift, task = math.inf, None, env
    while isinstance(task, gym.Wrapper):
        if type(task) is TimeLimit:
            limit = min(limit, task._max_episode_steps)
        elif type(task) is RewardShift and shift is None:
            shift = task
        elif type(task) not in TRANSPARENT_WRAPPERS:
            return None
        task = task.env
    if type(task) not in DYNAMICS or task.render_mode or "step" in vars(task):
        return None
    if isinstance(task, CartPoleEnv) and (
        task.kinematics_integrator != "euler" or task._sutton_barto_reward
    ):
        return None
    if isinstance(task, RandomRewardGrid) and shift and shift.weights is not None:
        return None
    return BatchedEnv(env, backend, limit, shift)
