"""Makes failure in a Gymnasium task permanent."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.utils import RecordConstructorArgs

from trl_unlearn.core.interfaces import Array


class PermanentFailure(gym.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Turns a task into one endless episode, which freezes on failure and then pays `after`.

    Termination is a failure unless its reward is at least `success`. After a success or a time-out,
    the task restarts within the same episode.
    """

    def __init__(
        self, env: gym.Env[Any, Any], success: float | None = None, after: float = 0.0
    ) -> None:
        RecordConstructorArgs.__init__(self, success=success, after=after)
        gym.Wrapper.__init__(self, env)
        self._success, self._after = None if success is None else float(success), float(after)
        # Saved here because `gym.make` replaces the wrapped task's spec with this one's.
        self.is_nondeterministic = env.spec is not None and env.spec.nondeterministic
        self._failed_state: Any = None
        self._options: dict[str, Any] | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._failed_state, self._options = None, options
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._failed_state is not None:
            frozen = copy.deepcopy(self._failed_state)
            return frozen, self._after, False, False, {"catastrophe": False}
        observation, paid, terminated, truncated, info = self.env.step(action)
        reward = float(paid)
        has_failed = bool(terminated) and (self._success is None or reward < self._success)
        if has_failed:
            self._failed_state = copy.deepcopy(observation)
        elif terminated or truncated:
            observation, _ = self.env.reset(options=self._options)
        return observation, reward, False, False, info | {"catastrophe": has_failed}


def permanent_task(
    task: str = "CartPole-v1",
    task_kwargs: Mapping[str, Any] | None = None,
    success: float | None = None,
    after: float = 0.0,
    render_mode: str | None = None,
) -> gym.Env[Any, Any]:
    """Make any registered task, wrapped in `PermanentFailure`."""
    rendering: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    env = gym.make(task, disable_env_checker=True, **rendering, **(task_kwargs or {}))
    return PermanentFailure(env, success, after)


def balance_pole(observation: Array) -> int:
    """Choose CartPole's action as a mentor, by a linear rule that balances near the middle."""
    place, speed, angle, turning = observation
    return int(0.1 * place + 0.3 * speed + 3 * angle + turning > 0)
