"""Evaluates a greedy policy exactly, from a task's known model."""

from collections.abc import Callable

import numpy as np

from trl_unlearn.core.interfaces import Array, Metrics
from trl_unlearn.envs.grid import RandomRewardGrid
from trl_unlearn.envs.grid_picture import draw_panels
from trl_unlearn.ops.planning import Mdp, optimal_value, policy_value

# The exact score asks the network about every cell at every step, at each evaluation.
MAX_SCORED_STATES = 250_000


class GridReport:
    """Scores and draws a grid's `q_values`, a map from `[n, size]` to `[members, n, actions]`."""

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


class ModelReport:
    """Scores `q_values` in an MDP. It maps state numbers `[n, 1]` to `[members, n, actions]`."""

    def __init__(self, model: Mdp, horizon: int, q_values: Callable[[Array], Array]) -> None:
        self._model, self._horizon, self._q_values = model, horizon, q_values
        self._random = self._value(np.zeros(len(model.start), int), exploration=1.0)
        self._room = optimal_value(model, horizon) - self._random

    def _value(self, actions: Array, exploration: float = 0.0) -> float:
        throughout = np.broadcast_to(actions, (self._horizon, len(actions)))
        return policy_value(self._model, throughout, exploration)

    def __call__(self) -> list[Metrics]:
        greedy = self._q_values(np.arange(len(self._model.start))[:, None]).argmax(-1)
        gains = [self._value(actions) - self._random for actions in greedy]
        has_room = self._room > 1e-9
        return [Metrics({"eval/optimality": own / self._room} if has_room else {}) for own in gains]
