"""Reads an environment's action masks, in any of the three ways in which they are given."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import RecordConstructorArgs

from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.masks import MASK, NONE_LEGAL, MaskedObservation, read_mask

Env = gym.Env[Any, Any]

METHOD = "action_masks"
TO_IGNORE = "to train without masks, add trl_unlearn.envs:IgnoreActionMask to its wrappers"


class IgnoreActionMask(gym.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Marks an environment whose action masks a new run must not use. It changes nothing else."""

    ignores_action_mask = True

    def __init__(self, env: Env) -> None:
        RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)


def mask_beside(env: Env, info: Mapping[str, Any] | None) -> Any:
    """Return the mask in `info`, or else that of `action_masks()`, or else None."""
    if info and info.get(MASK) is not None:
        return info[MASK]
    if not env.has_wrapper_attr(METHOD):
        return None
    found = env.get_wrapper_attr(METHOD)
    if not callable(found):  # A property may be the mask. A flag or a table of masks is not.
        return found if np.array(found, object).squeeze().ndim == 1 else None
    try:
        return found()
    except NotImplementedError:
        return None
    except TypeError:
        if _takes_no_arguments(found):
            raise
        return None


def _takes_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True


def wrappers_of(env: Env) -> Iterator[gym.Wrapper[Any, Any, Any, Any]]:
    """Yield an environment's wrappers, the outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def ignores_masks(env: Env) -> bool:
    return env.has_wrapper_attr("ignores_action_mask")


def action_wrapper_of(env: Env) -> gym.ActionWrapper[Any, Any, Any] | None:
    """Return the outermost `ActionWrapper`, unless the actions under it are continuous."""
    for wrapper in wrappers_of(env):
        if isinstance(wrapper, gym.ActionWrapper):
            return None if isinstance(wrapper.env.action_space, gym.spaces.Box) else wrapper
    return None


def restates_mask(env: Env) -> bool:
    """Return whether an `ActionWrapper`, or a wrapper round it, has its own `action_masks()`.

    That then overrules any other mask, which may number the actions as the inner environment does.
    """
    if (changer := action_wrapper_of(env)) is None:
        return False
    wrappers = list(wrappers_of(env))
    return any(METHOD in dir(each) for each in wrappers[: wrappers.index(changer) + 1])


def masks_by_state(env: Env) -> Array | None:
    """Return each state's mask, `[states, actions]`, from an `action_mask(state)` like Taxi's."""
    of_state, space = getattr(env.unwrapped, MASK, None), env.observation_space
    if not callable(of_state) or not hasattr(env.unwrapped, "P"):
        return None
    assert isinstance(space, gym.spaces.Discrete)
    try:
        return np.array([of_state(state) for state in range(int(space.n))], bool)
    except TypeError:  # It takes no state.
        return None


class _Inner(gym.Wrapper[Any, Any, Any, Any]):
    """A wrapper of the trainer's own, which is no part of the environment's spec."""

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec


class MaskReader(_Inner):
    """Checks each state's mask, and returns observations as `codec` encodes them.

    If the mask `is_optional`, every action is legal in an episode whose reset gives none.
    """

    def __init__(self, env: Env, codec: ObservationCodec, is_optional: bool) -> None:
        super().__init__(env)
        self._codec, self._is_optional, self._is_expected = codec, is_optional, True
        self._reads_info, self._is_ignored = (
            not restates_mask(env),
            is_optional and ignores_masks(env),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if self._is_optional:
            self._is_expected = self._given(observation, info) is not None
        return self._checked(observation, self._given(observation, info), False), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # Nothing uses a terminal state's mask, and `action_masks()` may fail there.
        given = None if terminated else self._given(observation, info)
        seen = self._checked(observation, given, terminated or truncated)
        return seen, reward, terminated, truncated, info

    def _given(self, observation: Any, info: Mapping[str, Any]) -> Any:
        if self._codec.appends_mask:
            return (
                None
                if self._is_ignored
                else mask_beside(self.env, info if self._reads_info else None)
            )
        return self._codec.encode(observation)[self._codec.mask]

    def _checked(self, observation: Any, given: Any, is_last: bool) -> Any:
        if given is not None:
            mask = read_mask(given, self._codec.mask_size)
        elif is_last or not self._is_expected:
            mask = np.ones(self._codec.mask_size, bool)
        else:
            raise UserError(
                f'the run uses action masks, but this state has neither info["{MASK}"] nor '
                f"{METHOD}()"
            )
        if not (is_last or mask.any()):
            raise UserError(f"{NONE_LEGAL}, and the episode has not ended")
        return MaskedObservation(observation, mask) if self._codec.appends_mask else observation


class LateMaskCheck(_Inner):
    """Refuses a mask from an environment that gave none when the run looked for one."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._has_method = env.has_wrapper_attr(METHOD)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        _, info = answer = self.env.reset(seed=seed, options=options)
        if mask_beside(self.env, info) is not None:
            raise UserError(
                f"it has an action mask now, and had none at its first reset; {TO_IGNORE}"
            )
        return answer

    def step(self, action: Any) -> Any:
        _, _, terminated, _, info = answer = self.env.step(action)
        may_have_one = (info and MASK in info) or (self._has_method and not terminated)
        if may_have_one and mask_beside(self.env, info) is not None:
            raise UserError(
                f"it has an action mask after a step, and needs one after a reset too; {TO_IGNORE}"
            )
        return answer


class AlreadyReset(_Inner):
    """An environment that was reset to look for a mask. That reset is not made a second time."""

    def __init__(self, env: Env, seed: int, options: dict[str, Any] | None) -> None:
        super().__init__(env)
        self._arguments: Any = seed, options and dict(options)
        self._observation, self.info = env.reset(seed=seed, options=options)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        is_made, self._arguments = self._arguments == (seed, options), None
        if is_made:
            return self._observation, self.info
        return self.env.reset(seed=seed, options=options)
