"""What a policy does at a log's observations, beside what was done there."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from trl_unlearn.core.interfaces import ActionValues, Array, Policy
from trl_unlearn.core.seeding import generator
from trl_unlearn.estimation.behaviour import ROWS_PER_PASS
from trl_unlearn.estimation.episodes import Episodes
from trl_unlearn.ops.interpolation import distinct_rows

# A continuous action agrees with one within this many standard deviations.
NEAR_ACTION = 0.25


class Decisions(NamedTuple):
    """A policy's `action` at each decision, and its `likelihood` of each row's logged one.

    For a continuous action that is a density, and so `agreement` has the chance instead.
    `consistency` is the mean agreement that it has with its own actions.
    """

    action: Array
    likelihood: Array
    agreement: Array
    consistency: float = 1.0


def greedy_decisions(
    episodes: Episodes, policy: Policy, scaled: Callable[[Array], Array], is_stationary: bool
) -> Decisions:
    logged, seen = scaled(episodes.steps["action"]), episodes.observations
    action = np.zeros((len(seen), *logged.shape[1:]), logged.dtype)
    order = np.argsort(times := episodes.decided_at * (not is_stationary), kind="stable")
    starts = {*(np.flatnonzero(np.diff(times[order])) + 1), *range(0, len(seen), ROWS_PER_PASS)}
    for some in np.split(order, sorted(starts)[1:]):
        firsts, kind = distinct_rows(seen[some])
        action[some] = scaled(policy.act(seen[some[firsts]][None], int(times[some[0]]))[0])[kind]
    if logged.ndim == 1:
        agrees = (action[: len(logged)] == logged).astype(float)
        return Decisions(action, agrees, agrees)
    # No logged action is the very same, so the near ones count, by a Gaussian kernel. It is
    # narrower than would be most accurate, so that its bias is small beside the interval.
    squares, size = np.square(action[: len(logged)] - logged).sum(1), logged.shape[1]
    variance = len(episodes.first) ** (-2 / (2 + size))
    density = np.exp(-squares / (2 * variance)) / (2 * np.pi * variance) ** (size / 2)
    return Decisions(action, density, squares < size * NEAR_ACTION**2)


def sampled_decisions(episodes: Episodes, policy: ActionValues) -> Decisions:
    """Draw an action at each decision from the policy's logits."""
    seen, rng = episodes.observations, generator(0, "decisions")
    logged = episodes.steps["action"][episodes.decided_after]
    action, chance, squares = np.zeros(len(seen), np.int64), np.zeros(len(seen)), 0.0
    for start in range(0, len(seen), ROWS_PER_PASS):
        some = slice(start, start + ROWS_PER_PASS)
        firsts, kind = distinct_rows(seen[some])
        chances = softmax(policy.q_values(seen[some][firsts][None])[0].astype(float), -1)[kind]
        action[some] = (chances.cumsum(1)[:, :-1] <= rng.random((len(kind), 1))).sum(1)
        chance[some] = (chances * (np.arange(chances.shape[1]) == logged[some, None])).sum(1)
        squares += np.square(chances).sum()
    return Decisions(action, chance[: len(episodes)], chance[: len(episodes)], squares / len(seen))
