"""Makes, checks and closes the copies of an environment that a run needs."""

import copy
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from trl_unlearn.configs.from_log import FromLogConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import MentorError, UserError
from trl_unlearn.core.interfaces import Mentor
from trl_unlearn.core.masks import MASK
from trl_unlearn.core.people import Queue, Roster, Visit, source_visit
from trl_unlearn.core.rewards import one_reward
from trl_unlearn.core.spaces import layout
from trl_unlearn.core.state import load_state
from trl_unlearn.envs.learned_reward import LearnedReward
from trl_unlearn.envs.making import EnvMaker
from trl_unlearn.envs.mask_search import describe_mask, mask_in_observation, may_have_masks
from trl_unlearn.envs.masks import (
    TO_IGNORE,
    AlreadyReset,
    LateMaskCheck,
    MaskReader,
    mask_beside,
    restates_mask,
    wrappers_of,
)
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.lookup import load_run
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.rollout.probes import SeedProbe, require_one_goal

logger = logging.getLogger(__name__)

# A reset that belongs to no one.
ANONYMOUS = source_visit(0, 0, 0)


class EnvFactory:
    """Makes copies of one environment, which messages call `role`, and has `cleanup` close them.

    The copy that the spaces are read from is handed out first, so that none is wasted. Their rows
    have the dtype and any action mask of the codecs that they are `like`. Where masks
    `are_optional`, an environment that gives none allows every action.
    """

    def __init__(
        self,
        factory: EnvMaker,
        role: str,
        cleanup: ExitStack,
        *,
        like: Codecs | None = None,
        are_optional: bool = False,
    ) -> None:
        self.factory, self.role, self.cleanup = factory, role, cleanup
        self._made: set[int] = set()
        self._seed_probe = SeedProbe(role)
        self.first = self._new()
        self._spare, self._are_optional = [self.first], are_optional
        try:
            codecs = Codecs.from_spaces(self.first.observation_space, self.first.action_space, role)
        except (UserError, AttributeError) as error:
            raise UserError(f"{role}: {error}") from error
        self.codecs = codecs.like(like) if like else codecs

    def like(self, codecs: Codecs, first: gym.Env[Any, Any] | None = None) -> "EnvFactory":
        """Return a factory that takes over from this one, with rows like those of `codecs`.

        It hands out `first`, if given, in place of the first copy.
        """
        successor = copy.copy(self)
        successor.codecs = self.codecs.like(codecs)
        successor._spare = self._spare if first is None else [first]
        return successor

    def make(self) -> gym.Env[Any, Any]:
        return self.with_masks(self._spare.pop() if self._spare else self._new())

    def for_workers(self) -> Callable[[], gym.Env[Any, Any]]:
        """Return a maker of copies that can be sent to a process, which must close them itself."""
        factory, with_masks = self.factory, self.with_masks
        return lambda: with_masks(factory())

    @property
    def with_masks(self) -> Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]:
        """A function that wraps a copy so that its masks are read, or refused, as `codecs` say."""
        codec, is_optional = self.codecs.observations, self._are_optional
        if codec.description.get(MASK) == {} and may_have_masks(self.first):
            return LateMaskCheck
        return lambda env: env if codec.mask is None else MaskReader(env, codec, is_optional)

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

    def try_a_step_under(self, mentor: Mentor) -> None:
        """Check the reward of an evaluation episode's first step, in which the mentor chooses."""
        env = self.make()
        with self.first_use("in an evaluation episode, which is reset without options"):
            observation, _ = env.reset(seed=0)
        with suppress(MentorError):  # Training meets that too, and leaves a run to resume.
            action = self.codecs.actions.decode(mentor(env, "a trial episode", observation))
            with self.first_use("at its first step"):
                one_reward(env.step(action)[1])

    def _try_steps(self, env: gym.Env[Any, Any], observation: Any, info: dict[str, Any]) -> None:
        """Check the reward of a spare copy that was just reset, and that it follows its seed."""
        with self.first_use("at its first step"):
            _, reward, _ended, _cut, _ = env.step(self._any_action(env, observation, info))
            one_reward(reward)
        self._seed_probe.compare(env, self.codecs, self._any_action)

    def _any_action(self, _env: gym.Env[Any, Any], observation: Any, _info: dict[str, Any]) -> Any:
        """Return the first legal action."""
        actions, codec = self.codecs.actions, self.codecs.observations
        if codec.mask is not None:
            return actions.decode(int(codec.encode(observation)[codec.mask].argmax()))
        return actions.decode(np.zeros(actions.shape, actions.dtype).tolist())

    def warn_of_running_statistics(self) -> None:
        for env in wrappers_of(self.first):
            if getattr(env, "update_running_mean", False):
                logger.warning(
                    "%s keeps statistics that differ between copies of %s and are not saved "
                    "with the model; scale by constants instead",
                    type(env).__name__,
                    self.role,
                )


def with_any_mask(plain: EnvFactory, trials: Sequence[Visit]) -> EnvFactory:
    """Look for a new run's action mask, and return a factory whose codecs record the outcome.

    Unless the observation has one, this takes the reset of the first of `trials` that works.
    """
    env, codecs = plain.first, plain.codecs
    if not codecs.actions.is_discrete:
        return plain
    if not may_have_masks(env):
        return plain.like(codecs.with_mask({}))
    with _about_the_mask(plain.role):
        if found := mask_in_observation(env, codecs):
            return plain.like(codecs.with_mask(found))
    begun, given = _mask_at_a_reset(plain, trials)
    with _about_the_mask(plain.role):
        return plain.like(codecs.with_mask(describe_mask(env, codecs, given)), begun)


@contextmanager
def _about_the_mask(role: str) -> Iterator[None]:
    try:
        yield
    except (UserError, ValueError) as error:
        raise UserError(f"{role}: {error}; {TO_IGNORE}") from error


def _mask_at_a_reset(plain: EnvFactory, trials: Sequence[Visit]) -> tuple[AlreadyReset | None, Any]:
    """Reset a copy. Return it if it is the factory's first, and any mask beside its observation.

    A visit is made on the first copy, and then serves as that copy's own first reset.
    `ANONYMOUS` is made on a spare one, and may fail, since an environment may need a person.
    """
    reads_info = not restates_mask(plain.first)
    for visit in trials:
        if visit is ANONYMOUS:
            with suppress(Exception), closing(plain.factory()) as env:
                _, info = env.reset(seed=visit.reset_seed)
                return None, mask_beside(env, info if reads_info else None)
            continue
        with plain.first_use("at its first reset"):
            begun = AlreadyReset(plain.first, visit.reset_seed, visit.options)
            return begun, mask_beside(plain.first, begun.info if reads_info else None)
    return None, None


class Targets(NamedTuple):
    """An agent's `own` task, and the one for `training`, whose rewards may be a reward model's."""

    own: EnvFactory
    training: EnvFactory


def stored_codecs(context: Context[Any]) -> Codecs | None:
    """Return the codecs of a run that has begun, which keeps to them with or without masks."""
    folder = context.replaced or context.folder
    if folder is None or not folder.model.exists():
        return None
    return Codecs.from_description(load_state(folder.model, tensors=False)["spaces"])


def open_target(context: Context[Any]) -> EnvFactory:
    """Open the agent's own task, with any action masks, without giving anyone an extra episode."""
    config, trials = context.config, [ANONYMOUS]
    roster = Roster(config.roster, context.user_filter)
    if not roster.is_empty and not isinstance(config, FromLogConfig):
        visit = Queue(roster, context.seeds[0])(0)
        trains_elsewhere = config.value_of("speed.workers") or config.value_of("reward.run")
        trials = [ANONYMOUS, visit] if trains_elsewhere else [visit]
    maker, stored = context.user_objects.target_maker(config), stored_codecs(context)
    opened = EnvFactory(maker, "env", context.cleanup, like=stored)
    if context.folder is None and not config.eval.every and not isinstance(config, FromLogConfig):
        require_one_goal(opened.first, opened.role)
    return opened if stored else with_any_mask(fit_for(context.device, opened), trials)


def fit_for(device: torch.device, env_factory: EnvFactory) -> EnvFactory:
    """Return a factory whose rows the device can hold: mps has no float64."""
    is_limited = device.type == "mps"
    return (
        env_factory.like(env_factory.codecs.with_dtype(np.float32)) if is_limited else env_factory
    )


def open_targets(context: Context[Any]) -> Targets:
    reward, cleanup = context.config.reward, context.cleanup
    own = open_target(context)
    if reward.run is None:
        return Targets(own, own)

    def paid() -> gym.Env[Any, Any]:
        return LearnedReward(own.factory(), model, reward.features)

    try:
        model = load_run(reward.run, UserObjects())
        maker = EnvMaker(paid, is_uniform=False)
        return Targets(own, EnvFactory(maker, "env", cleanup, like=own.codecs))
    except ValueError as error:
        raise UserError(f"reward.run, on the {reward.features} of env: {error}") from error


def require_same_spaces(codecs: Codecs, role: str, other: Codecs, other_role: str) -> None:
    """Refuse spaces that differ in anything but a Box's bounds and dtype, and the use of masks."""
    theirs = layout(other.with_mask(None).description)
    for kind, own in layout(codecs.with_mask(None).description).items():
        if own != theirs[kind]:
            raise UserError(
                f"{role} and {other_role} need the same {kind[:-1]} space, but have "
                f"{json.dumps(own)} and {json.dumps(theirs[kind])}"
            )
