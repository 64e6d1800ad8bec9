"""The true tables of the built-in tasks, for exact values and regret."""

from typing import Any

import gymnasium as gym
import numpy as np

from trl_unlearn.envs.grid import RandomRewardGrid
from trl_unlearn.envs.grid_report import bare
from trl_unlearn.envs.tabular import Tables, TabularMdp
from trl_unlearn.ops.planning import Model


def known_model(env: gym.Env[Any, Any]) -> tuple[Model, int] | None:
    """With its horizon. States are numbered as the observation's categories are, row by row."""
    task = bare(env)
    if type(task) is TabularMdp and task.features is None:
        return tables_model(task.tables), task.horizon
    if type(task) is RandomRewardGrid:
        return _grid_model(task), task.horizon
    return None


def tables_model(tables: Tables) -> Model:
    rewards = np.einsum("sat,sat->as", tables.transitions, tables.rewards)
    going_on = np.ascontiguousarray(tables.transitions.swapaxes(0, 1) * ~tables.terminal)
    return Model(going_on, rewards, tables.start)


def _grid_model(grid: RandomRewardGrid) -> Model:
    cells, times = len(grid.rewards), grid.horizon + 1
    moves = np.eye(cells)[grid.neighbours.T]
    moves = (1 - grid.slip) * moves + grid.slip * moves.mean(0)
    transitions = np.stack([np.kron(each, np.eye(times, k=1)) for each in moves])
    start = np.kron(np.full(cells, 1 / cells), np.eye(times)[0])
    return Model(transitions, grid.rewards.T.repeat(times, 1), start)
