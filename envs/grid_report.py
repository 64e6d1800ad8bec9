"""Evaluates a policy on the grid from its known model: an exact score, and a picture."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from trl_unlearn.core.interfaces import Array, Metrics
from trl_unlearn.envs.grid import RandomRewardGrid
from trl_unlearn.envs.grid_picture import draw_panels

# The exact score asks the network about every cell at every step, at each evaluation.
MAX_SCORED_STATES = 250_000


def bare(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """Return `env` without the wrappers that cannot make a task's model untrue."""
    while isinstance(env, gym.wrappers.OrderEnforcing | gym.wrappers.PassiveEnvChecker):
        env = env.env
    return env


class GridReport:
    """Scores and draws `q_values`, a map from `[n, size]` to `[members, n, actions]`."""

    def __init__(self, grid: RandomRewardGrid, q_values: Callable[[Array], Array]) -> None:
        self._grid, self._q_values = grid, q_values
        self._shown = (grid.coordinates[:, 2:] == grid.size // 2).all(1)
        self._optimal_q = grid.optimal_q()[self._shown]
        self._optimal, self._random = grid.optimal_value(), grid.random_value()

    def __call__(self) -> list[Metrics]:
        grid = self._grid
        metrics = []
        shape = (grid.size, -1, 2 * grid.dims)
        for q in self._q_values(grid.observations(0)[self._shown]):
            panels = {"Learned": q.reshape(shape), "Optimal": self._optimal_q.reshape(shape)}
            metrics.append(Metrics(images={"eval/value_and_policy": draw_panels(panels)}))

        if len(grid.rewards) * grid.horizon <= MAX_SCORED_STATES:
            by_time = [self._q_values(grid.observations(t)).argmax(-1) for t in range(grid.horizon)]
            for member, actions in zip(metrics, np.stack(by_time, 1), strict=True):
                gain = grid.policy_value(actions) - self._random
                member.scalars["eval/optimality"] = gain / (self._optimal - self._random)
        return metrics
