"""A ring road with potholes, whose passengers have tastes that a simulator does not know."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from trl_unlearn.core.errors import whole_number
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.seeding import generator

SEGMENTS, LANES = 12, 5
POTHOLE_REWARD = -1.0
PIXELS = 32


class Road(gym.Env[np.int64, np.int64]):
    """Drive one segment a step, steering left, straight or right. States are the road's cells.

    A cell, numbered `segment * LANES + lane`, pays its comfort plus `taste` times its view. Both
    are in [0, 1] and fixed by `task_seed`. Each segment has one pothole, which is a catastrophe.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 4}  # type: ignore[misc]

    def __init__(
        self, taste: float = 1.5, task_seed: int = 0, render_mode: str | None = None
    ) -> None:
        if not isinstance(taste, int | float) or not np.isfinite(taste):
            raise ValueError(f"taste must be a finite number, not {taste!r}")
        task_seed = whole_number("task_seed", task_seed, 0)
        rng, cells = generator(task_seed, "road"), SEGMENTS * LANES
        segment, lane = np.divmod(np.arange(cells), LANES)
        comfort, view = rng.random((2, cells))
        self.is_pothole = lane == rng.integers(LANES, size=SEGMENTS)[segment]
        self.rewards = np.where(self.is_pothole, POTHOLE_REWARD, comfort + taste * view)
        turned = (lane[:, None] + [-1, 0, 1]).clip(0, LANES - 1)
        self.moves = (segment[:, None] + 1) % SEGMENTS * LANES + turned
        self.initial_state_distrib = ~self.is_pothole / (cells - SEGMENTS)
        self.observation_space, self.action_space = map(gym.spaces.Discrete, self.moves.shape)
        self.render_mode, self._cell, self._mentor_draw = render_mode, 0, 0.0

    @property
    def P(self) -> list[list[list[tuple[float, int, float, bool]]]]:  # noqa: N802
        """The outcomes, as Gymnasium's toy-text tasks list them."""
        paid = self.rewards.tolist()
        return [[[(1.0, to, paid[to], False)] for to in own] for own in self.moves.tolist()]

    def mentor(self, observation: np.int64) -> int:
        """Choose a random move that misses the pothole, regardless of reward."""
        safe = np.flatnonzero(~self.is_pothole[self.moves[observation]])
        return int(safe[int(self._mentor_draw * len(safe))])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.int64, dict[str, Any]]:
        super().reset(seed=seed)
        return self._reach(self.np_random.choice(np.flatnonzero(~self.is_pothole))), {}

    def step(self, action: np.int64) -> tuple[np.int64, float, bool, bool, dict[str, Any]]:
        cell = self._reach(self.moves[self._cell, action])
        info = {"catastrophe": bool(self.is_pothole[cell])}
        return cell, float(self.rewards[cell]), False, False, info

    def _reach(self, cell: np.int64) -> np.int64:
        # Drawn whether or not the mentor is asked, so that an episode replays from its actions.
        self._cell, self._mentor_draw = int(cell), self.np_random.random()
        return cell

    def render(self) -> Any:
        """Draw the road. Greener cells pay more, potholes are black, and the car is red."""
        paid = self.rewards[~self.is_pothole]
        share = (self.rewards[:, None] - paid.min()) / np.ptp(paid)
        colours: Array = (235 - share * [195, 95, 165]) * ~self.is_pothole[:, None]
        cells = colours.astype(np.uint8).reshape(SEGMENTS, LANES, 3).swapaxes(0, 1)
        pixels = cells.repeat(PIXELS, 0).repeat(PIXELS, 1)
        left, top = (PIXELS * each + PIXELS // 4 for each in divmod(self._cell, LANES))
        pixels[top : top + PIXELS // 2, left : left + PIXELS // 2] = 215, 40, 40
        return pixels
