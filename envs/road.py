"""A ring road with potholes, whose passengers have tastes that a simulator does not know."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.seeding import generator

STRETCHES, LANES = 12, 5
POTHOLE_REWARD = -1.0
PIXELS = 32


class Road(gym.Env[np.int64, np.int64]):
    """The state is `stretch * LANES + lane`. Each step goes on a stretch: left, straight or right.

    A cell pays its comfort, and `taste` times how much people like its view. Both are in [0, 1] and
    fixed by `task_seed`. Each stretch has one pothole, and driving into it is a catastrophe.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 4}  # type: ignore[misc]

    def __init__(
        self, taste: float = 1.5, task_seed: int = 0, render_mode: str | None = None
    ) -> None:
        if not isinstance(taste, int | float) or not np.isfinite(taste):
            raise ValueError(f"taste must be a finite number, not {taste!r}")
        if not isinstance(task_seed, int) or task_seed < 0:
            raise ValueError(f"task_seed must be a whole number, 0 or more, not {task_seed!r}")
        rng, cells = generator(task_seed, "road"), STRETCHES * LANES
        stretch, lane = np.divmod(np.arange(cells), LANES)
        comfort, view = rng.random((2, cells))
        self.is_pothole = lane == rng.integers(LANES, size=STRETCHES)[stretch]
        self.rewards = np.where(self.is_pothole, POTHOLE_REWARD, comfort + taste * view)
        turned = (lane[:, None] + [-1, 0, 1]).clip(0, LANES - 1)
        self.moves = (stretch[:, None] + 1) % STRETCHES * LANES + turned
        self.initial_state_distrib = ~self.is_pothole / (cells - STRETCHES)
        self.observation_space, self.action_space = map(gym.spaces.Discrete, self.moves.shape)
        self.render_mode, self._cell, self._whim = render_mode, 0, 0.0

    @property
    def P(self) -> list[list[list[tuple[float, int, float, bool]]]]:  # noqa: N802
        """The outcomes, as Gymnasium's toy-text tasks list them."""
        paid = self.rewards.tolist()
        return [[[(1.0, to, paid[to], False)] for to in own] for own in self.moves.tolist()]

    def mentor(self, observation: np.int64) -> int:
        """Any move that misses the pothole. It knows nothing of comfort or taste."""
        safe = np.flatnonzero(~self.is_pothole[self.moves[observation]])
        return int(safe[int(self._whim * len(safe))])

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
        # Drawn whether or not the mentor is asked, so that an episode's actions play it again.
        self._cell, self._whim = int(cell), self.np_random.random()
        return cell

    def render(self) -> Any:
        """Greener cells pay more. Potholes are black, and the car is red."""
        paid = self.rewards[~self.is_pothole]
        share = (self.rewards[:, None] - paid.min()) / np.ptp(paid)
        colours: Array = (235 - share * [195, 95, 165]) * ~self.is_pothole[:, None]
        cells = colours.astype(np.uint8).reshape(STRETCHES, LANES, 3).swapaxes(0, 1)
        pixels = cells.repeat(PIXELS, 0).repeat(PIXELS, 1)
        left, top = (PIXELS * each + PIXELS // 4 for each in divmod(self._cell, LANES))
        pixels[top : top + PIXELS // 2, left : left + PIXELS // 2] = 215, 40, 40
        return pixels
