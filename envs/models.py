"""Extracts an environment's exact MDP, where it has one, for values, regret and density ratios."""

from typing import Any

import gymnasium as gym
import numpy as np
from scipy import sparse

from trl_unlearn.envs.grid import RandomRewardGrid
from trl_unlearn.envs.masks import IgnoreActionMask
from trl_unlearn.envs.shifts import PhysicsShift, RewardShift
from trl_unlearn.envs.tabular import Tables, TabularMdp
from trl_unlearn.ops.planning import Mdp

# The size limit on a grid's transition matrix, and on any task's values over all steps.
MAX_ENTRIES = 20_000_000

Env = gym.Env[Any, Any]


def bare(env: Env) -> Env:
    """Return `env` without the wrappers that cannot make a task's model untrue."""
    checks = gym.wrappers.OrderEnforcing | gym.wrappers.PassiveEnvChecker
    while isinstance(env, checks | IgnoreActionMask):
        env = env.env
    return env


def known_model(env: Env) -> tuple[Mdp, int] | None:
    """Return a built-in task's MDP and horizon. States are numbered as the codec numbers them."""
    task = bare(env)
    if type(task) is TabularMdp and task.features is None:
        return tables_model(task.tables), task.horizon
    if type(task) is RandomRewardGrid:
        entries = task.rewards.size * (task.horizon + 1) * 2 * task.dims
        return (_grid_model(task), task.horizon) if entries <= MAX_ENTRIES else None
    return None


def scorable_model(env: Env) -> tuple[Mdp, int] | None:
    """Return an MDP and horizon small enough to solve: built-in, or toy-text with a time limit."""
    known = known_model(env)
    if known is None and isinstance(limited := bare(env), gym.wrappers.TimeLimit):
        model = _listed_model(bare(limited.env))
        known = model and (model, limited._max_episode_steps)
    return known if known and len(known[0].start) * known[1] <= MAX_ENTRIES else None


def known_dynamics(env: Env) -> Mdp | None:
    """Return an MDP for its transitions alone: wrappers that shift the reward are ignored."""
    while isinstance(env := bare(env), gym.wrappers.TimeLimit | RewardShift | PhysicsShift):
        env = env.env
    known = known_model(env)
    return known[0] if known else _listed_model(env)


def tables_model(tables: Tables) -> Mdp:
    rewards = np.einsum("sat,sat->as", tables.transitions, tables.rewards)
    by_action = tables.transitions.swapaxes(0, 1).reshape(rewards.size, -1)
    return Mdp(sparse.csr_array(by_action), rewards, tables.start, tables.terminal)


def _grid_model(grid: RandomRewardGrid) -> Mdp:
    cells, times = len(grid.rewards), grid.horizon + 1
    moves = [sparse.eye_array(cells, format="csr")[reached] for reached in grid.neighbours.T]
    slipped, tick = sum(moves) / len(moves), sparse.eye_array(times, k=1)
    chances = [sparse.kron((1 - grid.slip) * each + grid.slip * slipped, tick) for each in moves]
    clock = np.tile(np.arange(times), cells)
    return Mdp(
        sparse.vstack(chances, format="csr"),
        grid.rewards.T.repeat(times, 1),
        (clock == 0) / cells,
        clock == grid.horizon,
    )


def _listed_model(task: Any) -> Mdp | None:
    """Build an MDP from `P[state][action]`, the outcomes listed by Gymnasium's toy-text tasks."""
    spaces = task.observation_space, task.action_space
    if (
        not all(isinstance(space, gym.spaces.Discrete) and not space.start for space in spaces)
        or not all(hasattr(task, name) for name in ("P", "initial_state_distrib"))
        or getattr(task, "fickle_passenger", False)  # Taxi leaves those moves out of P.
    ):
        return None
    states, actions = (int(space.n) for space in spaces)
    outcomes = [
        (action * states + state, *outcome)
        for action, state in np.ndindex(actions, states)
        for outcome in task.P[state][action]
    ]
    row, chance, reached, reward, is_end = map(np.array, zip(*outcomes, strict=True))
    return Mdp(
        sparse.csr_array((chance, (row, reached)), (actions * states, states)),
        np.bincount(row, chance * reward, actions * states).reshape(actions, states),
        np.asarray(task.initial_state_distrib, float),
        np.isin(np.arange(states), reached[is_end]),
    )
