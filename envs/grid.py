"""A grid with a fixed table of random rewards, small enough to solve exactly."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from trl_unlearn.core.errors import whole_number
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.seeding import generator
from trl_unlearn.envs import drawing

MAX_TABLE_ENTRIES = 20_000_000
MAX_DIMS = 20


class RandomRewardGrid(drawing.Drawn):
    """Walk a `size ** dims` grid for `horizon` steps, from a uniformly random cell.

    An observation is the cell's coordinates and then the steps taken. Action `2k` goes down axis
    `k` and `2k + 1` up it; a wall leaves the agent in place. With probability `slip` a random move
    is made instead, though the reward is still that of the chosen action.

    `task_seed` fixes a reward in [0, 1] for each cell and action. A source adds a table whose root
    mean square is `shift`: linear in the coordinates for each action, or independent in each entry.
    """

    def __init__(
        self,
        size: int = 6,
        dims: int = 3,
        horizon: int = 8,
        task_seed: int = 0,
        shift: float = 0.0,
        shift_kind: Literal["structured", "independent"] = "structured",
        slip: float = 0.0,
        reward_noise: float = 0.0,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(render_mode)
        self.size, self.dims = whole_number("size", size, 2), whole_number("dims", dims, 1)
        self.horizon = whole_number("horizon", horizon, 1)
        task_seed = whole_number("task_seed", task_seed, 0)
        for name, real in {"shift": shift, "slip": slip, "reward_noise": reward_noise}.items():
            if not isinstance(real, int | float) or not 0 <= real < math.inf:
                raise ValueError(f"{name} must be a number, 0 or more, not {real!r}")
        if slip > 1:
            raise ValueError(f"slip is a probability, and cannot be {slip}")
        if shift_kind not in ("structured", "independent"):
            raise ValueError(
                f"shift_kind must be 'structured' or 'independent', not {shift_kind!r}"
            )
        if dims > MAX_DIMS or self.size**self.dims * 2 * dims > MAX_TABLE_ENTRIES:
            raise ValueError(f"cells times actions may be at most {MAX_TABLE_ENTRIES:,}")

        self.slip, self.reward_noise = slip, reward_noise
        self.coordinates, self.neighbours = _geometry(self.size, self.dims)
        self.rewards = _rewards(self.size, self.dims, task_seed, shift, shift_kind)
        self.observation_space = gym.spaces.MultiDiscrete([size] * dims + [horizon + 1])
        self.action_space = gym.spaces.Discrete(2 * dims)
        self.cell = self._time = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.cell, self._time = int(self.np_random.integers(len(self.rewards))), 0
        return self._observation(), {}

    def set_observation(self, observation: Array) -> None:
        """Go to the cell and time that an observation shows, for alignment."""
        self.cell = int((self.coordinates == observation[:-1]).all(1).argmax())
        self._time = int(observation[-1])

    def step(self, action: np.int64) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        noise, slipped = self.noise(self.np_random)
        reward, move = float(self.rewards[self.cell, action]) + noise, int(action)
        self.cell = int(self.neighbours[self.cell, move if slipped < 0 else slipped])
        self._time += 1
        # The time is part of the state, so reaching the horizon is termination, not truncation.
        return self._observation(), reward, self._time >= self.horizon, False, {}

    def draw(self) -> Array:
        """Draw the first two axes through the agent's cell, shaded by each cell's best reward."""
        place = self.coordinates[self.cell].tolist()
        x, y, *rest = place if self.dims > 1 else [*place, 0]
        plane = self.rewards.reshape(self.size, -1, *[self.size] * len(rest), 2 * self.dims)
        best = plane[:, :, *rest].max(-1).T[::-1]
        return drawing.cells(best, len(best) - 1 - y, x, f"Step {self._time}, at {place}")

    def noise(self, rng: np.random.Generator) -> tuple[float, int]:
        """Draw a step's reward noise, and the move that it slips into, or -1 if it does not."""
        noise = rng.normal(scale=self.reward_noise) if self.reward_noise else 0.0
        slips = self.slip and rng.random() < self.slip
        return noise, int(rng.integers(2 * self.dims)) if slips else -1

    def _observation(self) -> Array:
        return np.array([*self.coordinates[self.cell].tolist(), self._time], dtype=np.int64)

    def observations(self, time: int) -> Array:
        """Return every cell's observation after `time` steps."""
        return np.column_stack([self.coordinates, np.full(len(self.coordinates), time)])

    def backup(self, next_value: Array) -> Array:
        """Return the exact Q, `[cells, actions]`, given each cell's value one step later."""
        reached = next_value[self.neighbours]
        q: Array = (
            self.rewards + (1 - self.slip) * reached + self.slip * reached.mean(1, keepdims=True)
        )
        return q

    def optimal_q(self) -> Array:
        """Return the optimal undiscounted Q at the first step, `[cells, actions]`."""
        return self._first_q(lambda q, _: q.max(1))

    def optimal_value(self) -> float:
        """Compute the expected return of the optimal policy."""
        return float(self.optimal_q().max(1).mean())

    def random_value(self) -> float:
        """Compute the expected return of uniformly random actions."""
        return float(self._first_q(lambda q, _: q.mean(1)).mean())

    def policy_value(self, actions: Array) -> float:
        """Compute the expected return of taking `actions[time, cell]`."""

        def chosen(q: Array, time: int) -> Array:
            return np.take_along_axis(q, actions[time, :, None], 1)[:, 0]

        return float(chosen(self._first_q(chosen), 0).mean())

    def _first_q(self, value_of: Callable[[Array, int], Array]) -> Array:
        q = self.rewards
        for time in range(self.horizon - 1, 0, -1):
            q = self.backup(value_of(q, time))
        return q


# Cached, because a run makes many copies of one grid: for each seed, source and evaluation.
@functools.lru_cache(maxsize=2)
def _geometry(size: int, dims: int) -> tuple[Array, Array]:
    """Return each cell's coordinates, and the cell that each action leads to."""
    coordinates = np.indices((size,) * dims).reshape(dims, -1).T
    cells = np.arange(len(coordinates))[:, None]
    strides = size ** np.arange(dims)[::-1]
    down, up = cells - strides * (coordinates > 0), cells + strides * (coordinates < size - 1)
    neighbours = np.stack([down, up], -1).reshape(len(cells), -1)
    coordinates.flags.writeable = neighbours.flags.writeable = False
    return coordinates, neighbours


@functools.lru_cache(maxsize=4)
def _rewards(size: int, dims: int, task_seed: int, shift: float, shift_kind: str) -> Array:
    coordinates, neighbours = _geometry(size, dims)
    rng = generator(task_seed, "grid shift")
    if shift_kind == "structured":
        centred = np.column_stack([2 * coordinates / (size - 1) - 1, np.ones(len(coordinates))])
        difference = centred @ rng.normal(size=(dims + 1, 2 * dims))
    else:
        difference = rng.normal(size=neighbours.shape)
    rewards: Array = generator(task_seed, "grid rewards").random(neighbours.shape)
    rewards += shift * difference / np.sqrt(np.square(difference).mean())
    rewards.flags.writeable = False
    return rewards
