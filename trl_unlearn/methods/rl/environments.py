"""The copies of an environment that a run needs, their spaces, and their closing."""

import functools
import json
import logging
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import gymnasium as gym
import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import Visit
from trl_unlearn.core.spaces import Codecs, describe
from trl_unlearn.envs.making import EnvMaker

logger = logging.getLogger(__name__)


class EnvFactory:
    """The copy that the spaces are read from is handed out first, so that none is wasted.

    `for_training` differs from it where a reward model pays in the environment's place.
    """

    def __init__(self, factory: EnvMaker, role: str, cleanup: ExitStack) -> None:
        self.factory, self.role, self.cleanup = factory, role, cleanup
        self._made: set[int] = set()
        self.first = self._new()
        self._spare, self.for_training = [self.first], self
        try:
            self.codecs = Codecs.from_description(
                {
                    "observations": describe(self.first.observation_space),
                    "actions": describe(self.first.action_space),
                }
            )
        except (UserError, AttributeError) as error:
            raise UserError(f"{role}: {error}") from error

    def bounds(self) -> Array:
        """The lows and the highs of an encoded observation's entries. A category has some room."""
        parts = []
        for leaf in self.codecs.observations.leaves:
            space = functools.reduce(
                operator.getitem, leaf.path, cast(Any, self.first.observation_space)
            )
            if isinstance(space, gym.spaces.Box):
                parts.append([space.low.ravel(), space.high.ravel()])
            else:
                counts = np.full(leaf.size, 2) if leaf.counts is None else leaf.counts
                parts.append([np.full(leaf.size, -0.5), counts - 0.5])
        return np.concatenate(parts, 1, dtype=float)

    def make(self) -> gym.Env[Any, Any]:
        return self._spare.pop() if self._spare else self._new()

    def _new(self) -> gym.Env[Any, Any]:
        env = self.factory()
        if id(env.unwrapped) in self._made:
            raise UserError(
                f"the function for {self.role} must make a new environment on each call"
            )
        self._made.add(id(env.unwrapped))
        self.cleanup.callback(env.close)
        return env

    @contextmanager
    def first_use(self, what: str) -> Iterator[None]:
        """What fails on the very first call is a mistake in the set-up."""
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            raise UserError(f"{self.role} fails {what}: {kind}{error}") from error

    def try_a_visit(self, visit: Visit) -> None:
        with self.first_use("at its first reset"):
            observation, _ = self.make().reset(seed=visit.reset_seed, options=visit.options)
            self.codecs.observations.encode(observation)

    def try_an_evaluation(self) -> None:
        """Otherwise a fault here would show only after `eval.every` steps."""
        env = self.make()
        with self.first_use("in an evaluation episode, which is reset without options"):
            env.reset(seed=0)
        with self.first_use("at its first step"):
            _observation, _reward, _ended, _cut, _info = env.step(self.codecs.actions.decode(0))

    def warn_of_running_statistics(self) -> None:
        env = self.first
        while isinstance(env, gym.Wrapper):
            if getattr(env, "update_running_mean", False):
                logger.warning(
                    "%s keeps statistics that differ between copies of %s and are not saved "
                    "with the model; scale by constants instead",
                    type(env).__name__,
                    self.role,
                )
            env = env.env

    def require_spaces_of(self, other: Codecs, other_role: str) -> None:
        require_same_spaces(self.codecs, self.role, other, other_role)


def require_same_spaces(codecs: Codecs, role: str, other: Codecs, other_role: str) -> None:
    for kind, own in codecs.description.items():
        if own != other.description[kind]:
            raise UserError(
                f"{role} and {other_role} need the same {kind[:-1]} space, but have "
                f"{json.dumps(own)} and {json.dumps(other.description[kind])}"
            )
