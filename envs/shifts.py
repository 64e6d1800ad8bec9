"""Wrappers that turn a standard task into a related one."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.utils import RecordConstructorArgs

from trl_unlearn.core.errors import suggestion
from trl_unlearn.core.interfaces import Array


class RewardShift(gym.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Pays `scale * reward + offset + weights . flatten(s) + action_bonus[a]`.

    `s` is the observation that the action was chosen in, so the shift is a function of (s, a).
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        scale: float = 1.0,
        offset: float = 0.0,
        weights: Sequence[float] | None = None,
        action_bonus: Sequence[float] | None = None,
    ) -> None:
        RecordConstructorArgs.__init__(
            self, scale=scale, offset=offset, weights=weights, action_bonus=action_bonus
        )
        gym.Wrapper.__init__(self, env)
        self.scale, self.offset = float(scale), float(offset)
        self.weights = _one_for_each("weights", weights, env.observation_space)
        self.bonus = _one_for_each("action_bonus", action_bonus, env.action_space)
        self._state_shift = 0.0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._state_shift = _dot(self.weights, self.observation_space, observation)
        return observation, info

    def stand_at(self, flat: Array) -> None:
        """Take the next action to be chosen in this flat observation."""
        self._state_shift = 0.0 if self.weights is None else float(self.weights @ flat)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        shift = self.offset + self._state_shift + _dot(self.bonus, self.action_space, action)
        self._state_shift = _dot(self.weights, self.observation_space, observation)
        return observation, self.scale * float(reward) + shift, terminated, truncated, info


def _one_for_each(name: str, values: Sequence[float] | None, space: gym.Space[Any]) -> Array | None:
    if values is None:
        return None
    array, length = np.asarray(values, dtype=float), gym.spaces.flatdim(space)
    if array.shape != (length,):
        raise ValueError(f"{name} must be a list of {length} numbers, not {values!r}")
    return array


def _dot(weights: Array | None, space: gym.Space[Any], value: Any) -> float:
    return 0.0 if weights is None else float(weights @ np.asarray(gym.spaces.flatten(space, value)))


class PhysicsShift(gym.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Overrides numeric constants of the unwrapped task, such as CartPole's `length`."""

    def __init__(self, env: gym.Env[Any, Any], **constants: Any) -> None:
        RecordConstructorArgs.__init__(self, **constants)
        gym.Wrapper.__init__(self, env)
        task = env.unwrapped
        known = [
            name
            for name, value in (vars(type(task)) | vars(task)).items()
            if isinstance(value, int | float) and not name.startswith("_")
        ]
        for name, value in constants.items():
            if name not in known:
                hint = suggestion(name, known) or f"; it has {', '.join(known) or 'none'}"
                raise ValueError(f"{type(task).__name__} has no constant {name!r}{hint}")
            if not isinstance(value, int | float) or not np.isfinite(value):
                raise ValueError(f"{name} must be a finite number, not {value!r}")
            setattr(task, name, value)

        # CartPole's dynamics read these two, which it works out only when it is built.
        if isinstance(task, CartPoleEnv):
            task.total_mass = constants.get("total_mass", task.masspole + task.masscart)
            task.polemass_length = constants.get("polemass_length", task.masspole * task.length)


class MujocoShift(gym.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Multiplies a MuJoCo task's gravity, its surfaces' friction, and its motors' gear."""

    def __init__(
        self, env: gym.Env[Any, Any], gravity: float = 1.0, friction: float = 1.0, gear: float = 1.0
    ) -> None:
        RecordConstructorArgs.__init__(self, gravity=gravity, friction=friction, gear=gear)
        gym.Wrapper.__init__(self, env)
        model: Any = getattr(env.unwrapped, "model", None)
        if not hasattr(model, "geom_friction"):
            raise ValueError(f"{type(env.unwrapped).__name__} is not a MuJoCo task")
        model.opt.gravity *= gravity
        model.geom_friction *= friction
        model.actuator_gear *= gear


def shifted_task(
    task: str = "CartPole-v1",
    task_kwargs: Mapping[str, Any] | None = None,
    reward: Mapping[str, Any] | None = None,
    physics: Mapping[str, float] | None = None,
    render_mode: str | None = None,
) -> gym.Env[Any, Any]:
    """Make any registered task under `RewardShift(**reward)` and `PhysicsShift(**physics)`."""
    rendering: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    env = gym.make(task, disable_env_checker=True, **rendering, **(task_kwargs or {}))
    return RewardShift(PhysicsShift(env, **(physics or {})), **(reward or {}))
