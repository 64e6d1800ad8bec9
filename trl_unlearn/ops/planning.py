"""Finite-horizon planning and policy evaluation in tabular MDPs."""

from typing import Any, NamedTuple

import numpy as np

from trl_unlearn.core.interfaces import Array


class Estimate(NamedTuple):
    """An MDP estimated from counts, as `[blocks, actions, states]`: one block, or one per step.

    `transitions` has a last axis of next states. A row's shortfall from 1 is the chance of ending.
    """

    transitions: Array
    rewards: Array
    visits: Array


class Mdp(NamedTuple):
    """An exact MDP: `rewards[a, s]`, `start[s]`, and the terminal states' mask `ends[s]`.

    `transitions` is a sparse matrix, with the row `a * states + s` and the column `s'`.
    """

    transitions: Any
    rewards: Array
    start: Array
    ends: Array

    def backup(self, value: Array) -> Array:
        """Return Q, `[actions, states]`, given each state's value one step later."""
        future: Array = self.transitions @ np.where(self.ends, 0.0, value)
        return self.rewards + future.reshape(self.rewards.shape)

    def chance(self, state: Array, action: Array, reached: Array) -> Array:
        return np.asarray(self.transitions[action * len(self.start) + state, reached])


def estimate(counts: Array, floor: float) -> Estimate:
    """Estimate an MDP from noisy counts, in which anything under `floor` is treated as zero.

    The last axis of `counts` has the next states, then terminations, then rewards in [-1, 1].
    """
    reached = np.where(counts[..., :-1] > floor, counts[..., :-1], 0.0)
    paid = np.where(np.abs(counts[..., -1]) > floor, counts[..., -1], 0.0)
    visits = reached.sum(-1)
    divisor = np.where(visits > 0, visits, np.inf)
    reached /= divisor[..., None]
    return Estimate(reached[..., :-1], np.clip(paid / divisor, -1, 1), visits)


def exploration_bonus(visits: Array, sampling: float, noise: float) -> Array:
    some = np.maximum(visits, 1.0)
    return sampling / np.sqrt(some) + noise / some


def value_iteration(known: Estimate, bonus: Array | float, untried: float, horizon: int) -> Array:
    """Return Q, `[horizon, actions, states]`. An untried action pays `untried` per remaining step.

    Values are capped as they are backed up. Q is not, so that a tie goes to the larger bonus.
    """
    q = np.empty((horizon, *known.rewards.shape[1:]))
    value, paid, is_tried = np.zeros(q.shape[-1]), known.rewards + bonus, known.visits > 0
    for step in reversed(range(horizon)):
        block, left = step % len(paid), horizon - step
        future = np.where(is_tried[block], known.transitions[block] @ value, untried * left)
        q[step] = paid[block] + future
        value = np.minimum(q[step].max(0), left)
    return q


def policy_value(model: Mdp, actions: Array, exploration: float = 0.0) -> float:
    """Compute the expected return of `actions[step, state]`, with epsilon `exploration`."""
    value, states = np.zeros(len(model.start)), np.arange(len(model.start))
    for chosen in actions[::-1]:
        q = model.backup(value)
        value = q[chosen, states]
        if exploration:
            value = value + exploration * (q.mean(0) - value)
    return float(model.start @ value)


def optimal_values(model: Mdp, horizon: int) -> Array:
    """Return each state's optimal value after each number of steps, `[horizon + 1, states]`."""
    values = np.zeros((horizon + 1, len(model.start)))
    for step in reversed(range(horizon)):
        values[step] = model.backup(values[step + 1]).max(0)
    return values


def optimal_value(model: Mdp, horizon: int) -> float:
    return float(model.start @ optimal_values(model, horizon)[0])


def optimality_gaps(model: Mdp, values: Array, step: Array, state: Array, action: Array) -> Array:
    """Return V*(s) - Q*(s, a) for each step.

    Over an episode the gaps sum, in expectation, to the regret of whatever policy took the steps.
    """
    moves = model.transitions[action * len(model.start) + state].tocoo()
    later = moves.data * ~model.ends[moves.col] * values[step[moves.row] + 1, moves.col]
    future = np.bincount(moves.row, later, len(state))
    gaps: Array = values[step, state] - model.rewards[action, state] - future
    return gaps
