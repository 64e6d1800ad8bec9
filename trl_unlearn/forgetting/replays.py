"""Whether an environment plays stored episodes the same way again."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import Visit
from trl_unlearn.core.spaces import Codecs

CHECKED_EPISODES = 200


class Played(NamedTuple):
    """An episode, or the start of one. It has one more observation than actions."""

    visit: Visit
    observations: Array
    actions: Array
    rewards: Array
    terminated: bool


def spread(count: int) -> list[int]:
    """Which of `count` episodes to check: all, or some from the first to the last."""
    return sorted({*np.linspace(0, count - 1, min(count, CHECKED_EPISODES)).astype(int).tolist()})


def replays_alike(env: gym.Env[Any, Any], codecs: Codecs, episodes: Iterable[Played]) -> bool:
    if env.spec is not None and env.spec.nondeterministic:
        return False
    try:
        # Last first: in the stored order, what it remembers of earlier episodes would not show.
        return all(_plays_alike(env, codecs, episode) for episode in reversed(list(episodes)))
    except UserError:  # An observation that no longer fits the space.
        return False


def _plays_alike(env: gym.Env[Any, Any], codecs: Codecs, episode: Played) -> bool:
    encode = codecs.observations.encode
    observation, _ = env.reset(seed=episode.visit.reset_seed, options=episode.visit.options)
    terminated = truncated = False
    for stored, action, paid in zip(
        episode.observations[:-1], episode.actions.tolist(), episode.rewards, strict=True
    ):
        if terminated or truncated or not np.array_equal(encode(observation), stored):
            return False
        observation, reward, terminated, truncated, _ = env.step(codecs.actions.decode(action))
        if np.asarray(reward, np.float32).item() != paid:
            return False
    same_end = bool(terminated) == episode.terminated
    return same_end and np.array_equal(encode(observation), episode.observations[-1])
