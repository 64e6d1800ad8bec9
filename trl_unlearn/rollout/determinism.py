"""Checks whether an environment plays stored episodes the same way again."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import Visit

CHECKED_EPISODES = 200
# As shares of a value, or of 1 if it is smaller. Another device's rounding first shows as a gap
# under ROUNDING. Unstable dynamics multiply it, by at most GROWTH a step, and past DIVERGED the
# two episodes can no longer be compared.
ROUNDING, GROWTH, DIVERGED = 1e-6, 10, 1e-3


class Played(NamedTuple):
    """An episode, or the start of one. It has one more observation than actions."""

    visit: Visit
    observations: Array
    actions: Array
    rewards: Array
    terminated: bool


def spread(count: int) -> list[int]:
    """Choose which of `count` episodes to check: all, or some from the first to the last."""
    return sorted({*np.linspace(0, count - 1, min(count, CHECKED_EPISODES)).astype(int).tolist()})


def replays_alike(
    env: gym.Env[Any, Any], codecs: Codecs, episodes: Iterable[Played], *, exactly: bool = False
) -> bool:
    """Play each episode's actions again, and return whether the environment answers as stored.

    Unless `exactly`, the episodes may have been played with other rounding, as on a GPU.
    """
    if env.spec is not None and env.spec.nondeterministic:
        return False
    try:
        # Last first: in the stored order, what it remembers of earlier episodes would not show.
        return all(
            _only_rounding(_gaps(env, codecs, episode), 0.0 if exactly else ROUNDING)
            for episode in reversed(list(episodes))
        )
    except UserError:  # An observation that no longer fits the space.
        return False


def _only_rounding(gaps: Iterable[float | None], rounding: float) -> bool:
    """Return whether the gaps grow from nothing without a jump."""
    widest = 0.0
    for gap in gaps:
        if gap is None:  # Rounding can move the end of an episode across a threshold.
            return widest > 0
        if not gap <= rounding + GROWTH * widest:
            return False
        if (widest := max(widest, gap)) > DIVERGED:
            break
    return True


def _gaps(env: gym.Env[Any, Any], codecs: Codecs, episode: Played) -> Iterator[float | None]:
    """Yield how far the reset, and then each step, is from the stored one. None is another end."""
    encode, last = codecs.observations.encode, len(episode.actions) - 1
    observation, _ = env.reset(seed=episode.visit.reset_seed, options=episode.visit.options)
    yield _gap(encode(observation), episode.observations[0])
    for step, action in enumerate(episode.actions.tolist()):
        observation, reward, terminated, truncated, _ = env.step(codecs.actions.decode(action))
        yield _gap(
            np.append(encode(observation), np.asarray(reward, np.float32)),
            np.append(episode.observations[step + 1], episode.rewards[step]),
        )
        ends_early = step < last and (terminated or truncated)
        if ends_early or (step == last and bool(terminated) != episode.terminated):
            yield None


def _gap(found: Array, stored: Array) -> float:
    found, stored = found.astype(np.float64), stored.astype(np.float64)
    return float(np.max(np.abs(found - stored) / np.maximum(1, np.abs(stored))))
