"""Vectorised dynamics of CartPole, Pendulum, the grid and the track.

A state is float64 `[rows, copies]`. Each class keeps the original environment's order of arithmetic
and of random draws, so the same seed plays the same episode.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv

from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.interfaces import Array
from trl_unlearn.envs.grid import RandomRewardGrid
from trl_unlearn.envs.track import STEER, WIND, Track


class StepOutcome(NamedTuple):
    """The next state's rows, the reward and the termination flag of each copy."""

    state: Sequence[Any]
    reward: Any
    terminated: Any


class Dynamics(Protocol):
    """A task's step for many copies, given `draws` random numbers each. `length` may be inf."""

    length: float
    draws: int

    def read(self) -> list[float]:
        """Return the original environment's current state."""

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        """Draw the random numbers of the next steps, as `[steps, draws]`."""

    def observe(self, state: Any, time: Any) -> Any:
        """Return the observations, as `[size, copies]`."""

    def step(self, state: Any, time: Any, action: Any, noise: Any) -> StepOutcome: ...


class CartPoleDynamics:
    """Gymnasium's CartPole under its Euler integrator."""

    length, draws = math.inf, 0

    def __init__(self, task: CartPoleEnv, backend: Backend) -> None:
        self._task, self._xp = task, backend.xp
        self._forces = backend.put(np.array([-task.force_mag, task.force_mag], float))

    def read(self) -> list[float]:
        return [*np.asarray(self._task.state)]

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return np.empty((steps, 0))

    def observe(self, state: Any, time: Any) -> Any:
        return state

    def step(self, state: Any, time: Any, action: Any, noise: Any) -> StepOutcome:
        task, xp = self._task, self._xp
        place, speed, angle, spin = state
        cos, sin, mass, lever = xp.cos(angle), xp.sin(angle), task.total_mass, task.polemass_length
        push = (self._forces[action] + lever * (spin * spin) * sin) / mass
        inertia = task.length * (4 / 3 - task.masspole * (cos * cos) / mass)
        angular_acceleration = (task.gravity * sin - cos * push) / inertia
        acceleration = push - lever * angular_acceleration * cos / mass
        place, speed = place + task.tau * speed, speed + task.tau * acceleration
        angle, spin = angle + task.tau * spin, spin + task.tau * angular_acceleration
        has_fallen = (abs(place) > task.x_threshold) | (abs(angle) > task.theta_threshold_radians)
        return StepOutcome((place, speed, angle, spin), xp.ones_like(place), has_fallen)


class PendulumDynamics:
    """Gymnasium's Pendulum. A torque stays in float32, as it does there."""

    length, draws = math.inf, 0

    def __init__(self, task: PendulumEnv, backend: Backend) -> None:
        self._task, self._backend = task, backend

    def read(self) -> list[float]:
        return [*np.asarray(self._task.state)]

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return np.empty((steps, 0))

    def observe(self, state: Any, time: Any) -> Any:
        xp = self._backend.xp
        return self._backend.stack([xp.cos(state[0]), xp.sin(state[0]), state[1]])

    def step(self, state: Any, time: Any, action: Any, noise: Any) -> StepOutcome:
        task, square, (angle, spin) = self._task, self._square, state
        torque = action[:, 0].clip(-task.max_torque, task.max_torque)
        from_upright = (angle + math.pi) % math.tau - math.pi
        cost = square(from_upright) + 0.1 * square(spin) + 0.001 * square(torque)
        pull = 3 * task.g / (2 * task.l) * self._backend.xp.sin(angle)
        spin = spin + (pull + 3.0 / (task.m * task.l**2) * torque) * task.dt
        spin = spin.clip(-task.max_speed, task.max_speed)
        return StepOutcome((angle + spin * task.dt, spin), -cost, time < 0)

    def _square(self, values: Any) -> Any:
        # A NumPy scalar's power goes through `pow`, which now and then rounds unlike a product.
        return values * values if self._backend.device else np.array([each**2 for each in values])


class GridDynamics:
    """`RandomRewardGrid`. A step's draws are the reward noise, and the slipped move or -1."""

    def __init__(self, task: RandomRewardGrid, backend: Backend) -> None:
        self._task, self._backend = task, backend
        self.length: float = task.horizon
        self.draws = 2 if task.slip or task.reward_noise else 0
        self._rewards, self._neighbours = backend.put(task.rewards), backend.put(task.neighbours)
        self._coordinates = backend.put(task.coordinates.T.astype(float))

    def read(self) -> list[float]:
        return [self._task.cell]

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return np.reshape([self._task.noise(rng) for _ in range(steps)], (steps, 2))

    def observe(self, state: Any, time: Any) -> Any:
        cell = self._backend.cast(state[0], "int64")
        return self._backend.xp.concatenate([self._coordinates[:, cell], time[None]])

    def step(self, state: Any, time: Any, action: Any, noise: Any) -> StepOutcome:
        cast = self._backend.cast
        cell, move = cast(state[0], "int64"), action
        reward = self._rewards[cell, action]
        if self.draws:
            reward = reward + noise[0]
            move = self._backend.xp.where(noise[1] < 0, action, cast(noise[1], "int64"))
        reached = cast(self._neighbours[cell, move], "float64")
        return StepOutcome((reached,), reward, time + 1 >= self.length)


class TrackDynamics:
    """`Track`. The state is the position and a fallen flag; the draws are wind, then jitters."""

    length = math.inf

    def __init__(self, task: Track, backend: Backend) -> None:
        self._task, self._backend, self.draws = task, backend, len(task.speeds) + 1
        self._speeds = backend.put(np.array(task.speeds, float)[:, None])

    def read(self) -> list[float]:
        return [*self._task.along, self._task.across, self._task.has_fallen]

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        return rng.uniform(-1, 1, (steps, self.draws))

    def observe(self, state: Any, time: Any) -> Any:
        return state[:-1]

    def step(self, state: Any, time: Any, action: Any, noise: Any) -> StepOutcome:
        task, xp, cast = self._task, self._backend.xp, self._backend.cast
        along = (state[:-2] + self._speeds * (1 + noise[1:] / 4)) % 1
        across = (state[-2] + STEER * cast(action - 1, "float64") + WIND * noise[0]).clip(0, 1)
        centre = 0.5 + task.bend * xp.sin(math.tau * along).sum(0)
        reward = (1 - abs(across - centre) / task.half_width).clip(0, 1) * (1 - state[-1])
        moved = xp.concatenate([along, across[None], cast(reward == 0, "float64")[None]])
        return StepOutcome(xp.where(state[-1] == 1, state, moved), reward, time < 0)
