"""Puts a simulator into the state that an observation shows, where that can be done."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs import classic_control

from trl_unlearn.core.interfaces import Array
from trl_unlearn.envs.shifts import RewardShift

# The method by which a user's simulator, or a wrapper of it, takes a flat observation.
HOOK = "set_observation"

Setter = Callable[[Array], None]


def _set_state(task: Any, observation: Array) -> None:
    task.state = observation.astype(float)


def _set_angles(count: int, task: Any, observation: Array) -> None:
    """Set a state whose first `count` entries are each shown as a cosine and a sine."""
    cosines, sines = observation[: 2 * count].astype(float).reshape(count, 2).T
    task.state = np.concatenate([np.arctan2(sines, cosines), observation[2 * count :]])


def _set_cart(task: Any, observation: Array) -> None:
    task.state, task.steps_beyond_terminated = observation.astype(float), None


def _set_joints(task: Any, observation: Array) -> None:
    """Set MuJoCo's positions and velocities. The first few positions may not be shown."""
    positions, velocities = task.data.qpos.copy(), task.model.nv
    lacking = max(len(positions) + velocities - len(observation), 0)
    hidden = getattr(task, "observation_structure", {}).get("skipped_qpos", lacking)
    shown = len(positions) - hidden
    positions[hidden:] = observation[:shown]
    wanted, speeds = observation[shown : shown + velocities], task.data.qvel
    # Some tasks show a velocity clipped. One that stays near the clip keeps what was hidden of it.
    seen = task._get_obs()[shown : shown + velocities]
    task.set_state(positions, wanted + (speeds - seen) * (abs(wanted - seen) < abs(seen) / 10))


SETTERS: dict[type, Callable[[Any, Array], None]] = {
    classic_control.PendulumEnv: functools.partial(_set_angles, 1),
    classic_control.AcrobotEnv: functools.partial(_set_angles, 2),
    classic_control.CartPoleEnv: _set_cart,
    classic_control.MountainCarEnv: _set_state,
    classic_control.Continuous_MountainCarEnv: _set_state,
}


def _layers(env: gym.Env[Any, Any]) -> Iterator[gym.Env[Any, Any]]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def own_method(env: gym.Env[Any, Any], name: str, arguments: int) -> Any:
    """Return the method of an environment or a wrapper that takes that many arguments, or None."""
    method = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    try:
        with suppress(ValueError):  # A compiled method may not show its signature.
            inspect.signature(method).bind(*range(arguments))  # type: ignore[arg-type]
    except TypeError:
        return None
    return method


def setter_of(env: gym.Env[Any, Any]) -> Setter | None:
    """Return what puts `env` at a flat observation: the user's hook, or else our guess.

    A wrapper or a subclass may make a guess wrong, so the caller must try it on known steps.
    """
    task, known = env.unwrapped, dict(SETTERS)
    if mujoco := sys.modules.get("gymnasium.envs.mujoco.mujoco_env"):
        known[mujoco.MujocoEnv] = _set_joints
    guesses = (functools.partial(f, task) for kind, f in known.items() if isinstance(task, kind))
    if (put := own_method(env, HOOK, 1) or next(guesses, None)) is None:
        return None
    shifts = [each for each in _layers(env) if isinstance(each, RewardShift)]

    def set_observation(observation: Array) -> None:
        put(observation)
        for shift in shifts:
            shift.stand_at(observation)

    return set_observation
