"""A small game that is played from an image."""

from typing import Any

import gymnasium as gym
import numpy as np

from trl_unlearn.core.errors import whole_number
from trl_unlearn.core.interfaces import Array
from trl_unlearn.envs import drawing

PIXELS_PER_CELL = 20


class Catch(drawing.Drawn):
    """Move a paddle under falling balls, one after another. A catch pays 1, and a miss -1.

    The observation is a board with a layer for each of the two or, with `screen`, its picture.
    """

    def __init__(
        self, side: int = 10, balls: int = 5, screen: bool = False, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode)
        self.side, self.balls = whole_number("side", side, 5), whole_number("balls", balls, 1)
        self._observe = self.draw if screen else self._board
        self._row = self._column = self._paddle = self._fallen = 0
        self.observation_space = gym.spaces.Box(
            0, 255 if screen else 1, self._observe().shape, np.uint8
        )
        self.action_space = gym.spaces.Discrete(3)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._paddle, self._fallen = self.side // 2, 0
        self._drop()
        return self._observe(), {}

    def _drop(self) -> None:
        self._row, self._column = 0, int(self.np_random.integers(self.side))

    def step(self, action: np.int64) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._paddle = min(max(self._paddle + int(action) - 1, 0), self.side - 1)
        self._row, reward = self._row + 1, 0.0
        if self._row == self.side - 1:
            reward, self._fallen = (1.0 if self._column == self._paddle else -1.0), self._fallen + 1
            self._drop()
        return self._observe(), reward, self._fallen == self.balls, False, {}

    def _board(self) -> Array:
        board = np.zeros((self.side, self.side, 2), np.uint8)
        board[self._row, self._column, 0] = board[-1, self._paddle, 1] = 1
        return board

    def draw(self) -> Array:
        cells = 255 * self._board()[..., [0, 0, 1]]
        return cells.repeat(PIXELS_PER_CELL, 0).repeat(PIXELS_PER_CELL, 1)
