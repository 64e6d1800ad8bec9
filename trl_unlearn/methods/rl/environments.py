"""Makes, checks and closes the copies of an environment that a run needs."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from trl_unlearn.configs.sharded import LoggedConfig
from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.codecs import Codecs, DiscreteCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.masks import read_mask
from trl_unlearn.core.people import Queue, Roster, Visit, source_visit
from trl_unlearn.core.rewards import one_reward
from trl_unlearn.core.spaces import Description, layout
from trl_unlearn.core.state import load_state
from trl_unlearn.envs.batched import batched_form
from trl_unlearn.envs.learned_reward import LearnedReward
from trl_unlearn.envs.making import EnvMaker
from trl_unlearn.envs.masks import (
    TO_IGNORE,
    AlreadyReset,
    LateMaskCheck,
    MaskReader,
    action_wrapper_over_mask,
    mask_beside,
    require_mask_kept,
    wrappers_of,
)
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.lookup import load_run
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.rollout.probes import SeedProbe

logger = logging.getLogger(__name__)

# A reset that belongs to no one.
ANONYMOUS = source_visit(0, 0, 0)


class EnvFactory:
    """Makes copies of one environment, which messages call `role`, and has `cleanup` close them.

    The copy that the spaces are read from is handed out first, so that none is wasted. The copies
    have the action masks of the codecs that they are `like`. Without those, a mask is looked for
    at the reset of the first of `trials` that works, and without `trials` masks are not used.
    Where masks `are_optional`, an environment that gives none allows every action.
    """

    def __init__(
        self,
        factory: EnvMaker,
        role: str,
        cleanup: ExitStack,
        *,
        like: Codecs | None = None,
        dtype: np.dtype[Any] | None = None,
        trials: Sequence[Visit] = (),
        are_optional: bool = False,
    ) -> None:
        self.factory, self.role, self.cleanup = factory, role, cleanup
        self._made: set[int] = set()
        self._seed_probe = SeedProbe(role)
        self.first = self._new()
        self._spare, self._are_optional = [self.first], are_optional
        try:
            spaces = self.first.observation_space, self.first.action_space
            self.codecs = Codecs.from_spaces(*spaces, role)
        except (UserError, AttributeError) as error:
            raise UserError(f"{role}: {error}") from error
        self._seeks_masks = (
            like is None
            and bool(trials)
            and self.codecs.actions.is_discrete
            and not self.first.has_wrapper_attr("ignores_action_mask")
            and batched_form(self.first, Backend()) is None
        )
        if dtype is not None:
            self.codecs = self.codecs.with_dtype(dtype)
        if like is not None:
            self.codecs = self.codecs.like(like)
        elif self._seeks_masks:
            self.codecs = self.codecs.with_mask(self._find_mask(trials))

    def _find_mask(self, trials: Sequence[Visit]) -> Description | None:
        """Describe the environment's action mask, if it has one."""
        actions, codec = self.codecs.actions, self.codecs.observations
        assert isinstance(actions, DiscreteCodec)
        with self._about_its_mask():
            found = codec.mask_inside()
        is_usable = found is not None and found["size"] == actions.count
        given = None if is_usable else self._mask_at_a_reset(trials)
        with self._about_its_mask():
            if given is not None:
                is_by_part = isinstance(given, tuple) and any(map(np.ndim, given))
                found = {"size": sum(map(np.size, given)) if is_by_part else int(np.size(given))}
            elif not is_usable:
                require_mask_kept(self.first)
            if found:
                actions.require_mask_size(found["size"])
            if given is not None:
                read_mask(given, actions.count)
        if found and (wrapper := action_wrapper_over_mask(self.first)):
            logger.warning(
                "%s changes actions, so an illegal one may reach %s unless the action mask is "
                "changed to match",
                wrapper,
                self.role,
            )
        return found

    @contextmanager
    def _about_its_mask(self) -> Iterator[None]:
        try:
            yield
        except (UserError, ValueError) as error:
            raise UserError(f"{self.role}: {error}; {TO_IGNORE}") from error

    def _mask_at_a_reset(self, trials: Sequence[Visit]) -> Any:
        """Reset a copy, and return any mask beside its observation.

        A visit is made on the first copy, and then serves as that copy's own first reset.
        `ANONYMOUS` is made on a spare one, and may fail, since an environment may need a person.
        """
        for visit in trials:
            if visit is ANONYMOUS:
                with suppress(Exception), closing(self.factory()) as env:
                    return mask_beside(env, env.reset(seed=visit.reset_seed)[1])
                continue
            with self.first_use("at its first reset"):
                self._spare = [begun := AlreadyReset(self.first, visit.reset_seed, visit.options)]
                return mask_beside(self.first, begun.info)
        return None

    def make(self) -> gym.Env[Any, Any]:
        return self.with_masks(self._spare.pop() if self._spare else self._new())

    def for_workers(self) -> Callable[[], gym.Env[Any, Any]]:
        """Return a maker of copies that can be sent to a process, which must close them itself."""
        factory, with_masks = self.factory, self.with_masks
        return lambda: with_masks(factory())

    @property
    def with_masks(self) -> Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]:
        """What wraps a copy of the environment so that its observations suit `codecs`."""
        codec, is_optional = self.codecs.observations, self._are_optional
        if self._seeks_masks and codec.mask is None:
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
    if not roster.is_empty and not isinstance(config, LoggedConfig):
        visit = Queue(roster, context.seeds[0])(0)
        trains_elsewhere = config.value_of("speed.workers") or config.value_of("reward.run")
        trials = [ANONYMOUS, visit] if trains_elsewhere else [visit]
    maker, like = context.user_objects.target_maker(config), stored_codecs(context)
    return EnvFactory(maker, "env", context.cleanup, like=like, trials=trials)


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
