"""Finite-horizon planning in tables. Transition rows may sum to less than 1: the rest is an end."""

from typing import NamedTuple

import numpy as np

from trl_unlearn.core.interfaces import Array


class Estimate(NamedTuple):
    """`[blocks, actions, states]`, and next states for `transitions`. A block is a step, or all."""

    transitions: Array
    rewards: Array
    visits: Array


class Model(NamedTuple):
    """A task's true `transitions[a, s, s']`, `rewards[a, s]` and `start[s]`."""

    transitions: Array
    rewards: Array
    start: Array


def estimate(counts: Array, floor: float) -> Estimate:
    """The last axis counts next states, then endings, then rewards in [-1, 1].

    What is under `floor` is taken to be noise.
    """
    reached = np.where(counts[..., :-1] > floor, counts[..., :-1], 0.0)
    paid = np.where(np.abs(counts[..., -1]) > floor, counts[..., -1], 0.0)
    visits = reached.sum(-1)
    divisor = np.where(visits > 0, visits, np.inf)
    reached /= divisor[..., None]
    return Estimate(reached[..., :-1], np.clip(paid / divisor, -1, 1), visits)


def exploration_bonus(visits: Array, sampling: float, noise: float) -> Array:
    some = np.maximum(visits, 1.0)
    bonus: Array = sampling / np.sqrt(some) + noise / some
    return bonus


def value_iteration(known: Estimate, bonus: Array | float, untried: float, horizon: int) -> Array:
    """Q, `[horizon, actions, states]`. An untried action pays `untried` at each step that is left.

    Values are capped as they are passed back. Q is not, so that a tie goes to the larger bonus.
    """
    q = np.empty((horizon, *known.rewards.shape[1:]))
    value, paid, is_tried = np.zeros(q.shape[-1]), known.rewards + bonus, known.visits > 0
    for step in reversed(range(horizon)):
        block, left = step % len(paid), horizon - step
        future = np.where(is_tried[block], known.transitions[block] @ value, untried * left)
        q[step] = paid[block] + future
        value = np.minimum(q[step].max(0), left)
    return q


def policy_value(model: Model, actions: Array, exploration: float = 0.0) -> float:
    """The expected return of `actions[step, state]`, with that chance of a random one instead."""
    value, states = np.zeros(len(model.start)), np.arange(len(model.start))
    for chosen in actions[::-1]:
        q = model.rewards + model.transitions @ value
        value = q[chosen, states]
        if exploration:
            value = value + exploration * (q.mean(0) - value)
    return float(model.start @ value)


def optimal_value(model: Model, horizon: int) -> float:
    value = np.zeros(len(model.start))
    for _ in range(horizon):
        value = (model.rewards + model.transitions @ value).max(0)
    return float(model.start @ value)
