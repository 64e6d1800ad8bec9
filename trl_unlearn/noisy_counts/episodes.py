"""Fixed-size storage for whole episodes, and a player that runs many at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from trl_unlearn.core.codecs import Codecs, ObservationCodec
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import Visit
from trl_unlearn.core.rewards import one_reward


class Episodes(NamedTuple):
    """Arrays of `[episodes, horizon]`, with one more observation. An empty slot is all zeros."""

    observations: Array
    actions: Array
    rewards: Array
    lengths: Array
    terminated: Array

    @classmethod
    def empty(cls, count: int, horizon: int, codec: ObservationCodec) -> "Episodes":
        return cls(
            np.zeros((count, horizon + 1, codec.size), codec.dtype),
            np.zeros((count, horizon), np.int16),
            np.zeros((count, horizon), np.float32),
            np.zeros(count, np.int32),
            np.zeros(count, bool),
        )

    def between(self, first: int, stop: int) -> "Episodes":
        """Return a view of the episodes from `first` up to `stop`."""
        return Episodes(*(column[first:stop] for column in self))

    def erase(self, places: Sequence[int] | slice) -> None:
        for column in self:
            column[places] = 0


class Player:
    """Plays episodes in lockstep, one environment each, so that one call chooses every action."""

    def __init__(self, make_env: Callable[[], gym.Env[Any, Any]], codecs: Codecs) -> None:
        self._make_env, self._codecs = make_env, codecs
        self._envs: list[gym.Env[Any, Any]] = []
        self._actions = [codecs.actions.decode(index) for index in range(codecs.actions.count)]

    def play(
        self,
        visits: Sequence[Visit | None],
        choose: Callable[[int, Array, Array], Array],
        into: Episodes,
    ) -> None:
        """Fill `into`. `choose` gets the step, and the live episodes' indices and observations."""
        self._envs += [self._make_env() for _ in range(len(visits) - len(self._envs))]
        envs, decoded, encode = self._envs, self._actions, self._codecs.observations.encode_all
        present = {place: visit for place, visit in enumerate(visits) if visit}
        if not present:
            return
        live = np.array(list(present))
        try:
            starts = [
                envs[at].reset(seed=visit.reset_seed, options=visit.options)[0]
                for at, visit in present.items()
            ]
            into.observations[live, 0] = encode(starts)
            for step in range(into.actions.shape[1]):
                actions = choose(step, live, into.observations[live, step])
                moves = zip(live.tolist(), actions.tolist(), strict=True)
                outcomes = [envs[place].step(decoded[action]) for place, action in moves]
                reached, rewards, terminated, truncated, _ = zip(*outcomes, strict=True)
                if not isinstance(rewards[0], float | int | np.number):
                    rewards = tuple(map(one_reward, rewards))
                into.observations[live, step + 1] = encode(reached)
                into.actions[live, step], into.rewards[live, step] = actions, np.ravel(rewards)
                into.lengths[live], into.terminated[live] = step + 1, np.ravel(terminated)
                live = live[~np.logical_or(terminated, truncated).ravel()]
                if not len(live):
                    break
        except UserError as error:
            raise RunError(str(error)) from error
        if not np.isfinite(into.rewards).all():
            raise RunError("the reward is not finite")
