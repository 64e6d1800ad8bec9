"""Makes, checks and closes the copies of an environment that a run needs."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import Visit
from trl_unlearn.core.rewards import one_reward
from trl_unlearn.core.spaces import Codecs, describe, layout
from trl_unlearn.envs.learned_reward import LearnedReward
from trl_unlearn.envs.making import EnvMaker
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.lookup import load_run
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.rollout.probes import SeedProbe

logger = logging.getLogger(__name__)


class EnvFactory:
    """Makes copies of one environment, which messages call `role`, and has `cleanup` close them.

    The copy that the spaces are read from is handed out first, so that none is wasted.
    """

    def __init__(self, factory: EnvMaker, role: str, cleanup: ExitStack) -> None:
        self.factory, self.role, self.cleanup = factory, role, cleanup
        self._made: set[int] = set()
        self._seed_probe = SeedProbe(role)
        self.first = self._new()
        self._spare = [self.first]
        try:
            spaces = {
                "observations": describe(self.first.observation_space),
                "actions": describe(self.first.action_space),
            }
            self.codecs = Codecs.from_description(spaces, role)
        except (UserError, AttributeError) as error:
            raise UserError(f"{role}: {error}") from error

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
        """Report any error inside as a mistake in the set-up, since this is the first call."""
        try:
            with self._seed_probe.watching():
                yield
        except Exception as error:
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            raise UserError(f"{self.role} fails {what}: {kind}{error}") from error

    def try_a_visit(self, visit: Visit) -> None:
        with self.first_use("at its first reset"):
            env = self.make()
            observation, info = env.reset(seed=visit.reset_seed, options=visit.options)
            self.codecs.observations.encode(observation)
        if visit.user_id is None:  # A person's episode is never played on.
            self._try_steps(env, observation, info)

    def try_an_evaluation(self) -> None:
        """Reset and step a copy, or else a fault would show only after `eval.every` steps."""
        env = self.make()
        with self.first_use("in an evaluation episode, which is reset without options"):
            observation, info = env.reset(seed=0)
        self._try_steps(env, observation, info)

    def _try_steps(self, env: gym.Env[Any, Any], observation: Any, info: dict[str, Any]) -> None:
        """Check the reward of a spare copy that was just reset, and that it follows its seed."""
        with self.first_use("at its first step"):
            _, reward, _ended, _cut, _info = env.step(self._any_action(env, observation, info))
            one_reward(reward)
        self._seed_probe.compare(env, self.codecs, self._any_action)

    def _any_action(self, _env: gym.Env[Any, Any], _observation: Any, _info: dict[str, Any]) -> Any:
        actions = self.codecs.actions
        return actions.decode(np.zeros(actions.shape, actions.dtype).tolist())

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


class Targets(NamedTuple):
    """An agent's `own` task, and the one for `training`, whose rewards may be a reward model's."""

    own: EnvFactory
    training: EnvFactory


def open_targets(context: Context[Any]) -> Targets:
    reward, cleanup = context.config.reward, context.cleanup
    own = EnvFactory(context.user_objects.target_maker(context.config), "env", cleanup)
    if reward.run is None:
        return Targets(own, own)

    def paid() -> gym.Env[Any, Any]:
        return LearnedReward(own.factory(), model, reward.features)

    try:
        model = load_run(reward.run, UserObjects())
        return Targets(own, EnvFactory(EnvMaker(paid, is_uniform=False), "env", cleanup))
    except ValueError as error:
        raise UserError(f"reward.run, on the {reward.features} of env: {error}") from error


def require_same_spaces(codecs: Codecs, role: str, other: Codecs, other_role: str) -> None:
    """Refuse spaces that differ in anything but a Box's bounds and dtype."""
    theirs = layout(other.description)
    for kind, own in layout(codecs.description).items():
        if own != theirs[kind]:
            raise UserError(
                f"{role} and {other_role} need the same {kind[:-1]} space, but have "
                f"{json.dumps(own)} and {json.dumps(theirs[kind])}"
            )
