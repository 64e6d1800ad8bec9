"""Whole episodes in fixed places, and the playing of many at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import Visit
from trl_unlearn.core.spaces import Codecs, ObservationCodec


class Episodes(NamedTuple):
    """`[episodes, horizon]`, with one more observation. An empty place is all zeros."""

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
        """A view."""
        return Episodes(*(column[first:stop] for column in self))

    def erase(self, places: Sequence[int] | slice) -> None:
        for column in self:
            column[places] = 0


class Player:
    """Steps a copy of the environment for each visit, so that one call chooses every action."""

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
        """`choose` gets the step, the places still playing, and their observations."""
        self._envs += [self._make_env() for _ in range(len(visits) - len(self._envs))]
        try:
            self._play(visits, choose, into)
        except UserError as error:
            raise RunError(str(error)) from error
        if not np.isfinite(into.rewards).all():
            raise RunError("the reward is not finite")

    def _play(
        self,
        visits: Sequence[Visit | None],
        choose: Callable[[int, Array, Array], Array],
        into: Episodes,
    ) -> None:
        envs, decoded, encode = self._envs, self._actions, self._codecs.observations.encode_all
        present = {place: visit for place, visit in enumerate(visits) if visit}
        if not present:
            return
        live = np.array(list(present))
        into.observations[live, 0] = encode(
            [
                envs[at].reset(seed=each.reset_seed, options=each.options)[0]
                for at, each in present.items()
            ]
        )
        for step in range(into.actions.shape[1]):
            actions = choose(step, live, into.observations[live, step])
            moves = zip(live.tolist(), actions.tolist(), strict=True)
            outcomes = [envs[place].step(decoded[action]) for place, action in moves]
            reached, rewards, terminated, truncated, _ = zip(*outcomes, strict=True)
            into.observations[live, step + 1] = encode(reached)
            into.actions[live, step], into.rewards[live, step] = actions, np.ravel(rewards)
            into.lengths[live], into.terminated[live] = step + 1, np.ravel(terminated)
            live = live[~np.logical_or(terminated, truncated).ravel()]
            if not len(live):
                return
