"""A small navigation task with continuous states."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from trl_unlearn.core.errors import whole_number
from trl_unlearn.core.interfaces import Array
from trl_unlearn.envs import drawing

MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
STRIDE, JITTER, WIDTH = 0.12, 0.03, 0.15
# Each hill's x, y and height.
HILLS = ((0.8, 0.75, 1.0), (0.2, 0.25, 0.3))


class TwoHills(drawing.Drawn):
    """Walk the unit square from a random point. The reward is the height of the point reached."""

    def __init__(self, horizon: int = 10, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.horizon = whole_number("horizon", horizon, 1)
        self.observation_space = gym.spaces.Box(0, 1, (2,))
        self.action_space = gym.spaces.Discrete(len(MOVES))
        self._x, self._y, self._time = 0.0, 0.0, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._x, self._y, self._time = self.np_random.random(), self.np_random.random(), 0
        return np.array((self._x, self._y), np.float32), {}

    def step(self, action: np.int64) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        (east, north), jitter = MOVES[action], self.np_random.standard_normal
        x = self._x = min(1.0, max(0.0, self._x + STRIDE * east + JITTER * jitter()))
        y = self._y = min(1.0, max(0.0, self._y + STRIDE * north + JITTER * jitter()))
        self._time += 1
        height = max(
            top * math.exp(-((x - at_x) ** 2 + (y - at_y) ** 2) / (2 * WIDTH**2))
            for at_x, at_y, top in HILLS
        )
        return np.array((x, y), np.float32), height, False, self._time >= self.horizon, {}

    def draw(self) -> Array:
        return drawing.field(_heights, self._x, self._y, f"Step {self._time}")


def _heights(x: Array, y: Array) -> Array:
    """Compute `step`'s height for arrays. In `step`, NumPy would be slower and round otherwise."""
    each = [top * np.exp(-((x - a) ** 2 + (y - b) ** 2) / (2 * WIDTH**2)) for a, b, top in HILLS]
    heights: Array = np.max(each, 0)
    return heights
