"""Notices an environment that ignores its seed or has several rewards, and changes no draw."""

import json
import logging
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.rewards import TO_COMBINE, one_reward

logger = logging.getLogger(__name__)

PROBED_STEPS = 16
PASS_REWARDS_ON = (
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.TimeLimit,
)
# Returns an action, given the environment and its last observation and info.
Chooser = Callable[[gym.Env[Any, Any], Any, dict[str, Any]], Any]


class SeedProbe:
    """Warns, once, if the environment called `role` has randomness that its seed does not fix."""

    def __init__(self, role: str) -> None:
        self._role, self._has_warned = role, False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notice any use of a global generator inside. This takes no step of its own."""
        before = _global_states()
        yield
        if used := [name for name, state in _global_states().items() if state != before[name]]:
            self._warn(f"uses the global random generator of {used[0]}")

    def compare(self, env: gym.Env[Any, Any], codecs: Codecs, choose: Chooser) -> None:
        """Play a few steps twice from the same seeds, in episodes that belong to no one.

        `env` must be a spare copy. One that says that it is nondeterministic is left alone.
        """
        if self._has_warned or is_declared_nondeterministic(env):
            return
        # Any other fault is left for training, whose messages say more.
        with _global_generators_restored(), suppress(Exception), self.watching():
            first, second = (list(_play(env, codecs, choose)) for _ in range(2))
            if first != second:
                self._warn("plays differently from the same seed and actions")

    def _warn(self, fault: str) -> None:
        if not self._has_warned:
            logger.warning(
                "%s %s, so this run cannot be repeated, resumed or forgotten from exactly: call "
                "super().reset(seed=seed) in its reset, and draw only from self.np_random",
                self._role,
                fault,
            )
        self._has_warned = True


def require_one_goal(env: gym.Env[Any, Any], role: str) -> None:
    """Refuse a task that declares a vector reward in `reward_space`, as MO-Gymnasium's do.

    This takes no step, so it serves where none may be taken. Any wrapper that is not known to
    leave rewards alone may combine them.
    """
    while type(env) in PASS_REWARDS_ON:
        assert isinstance(env, gym.Wrapper)
        env = env.env
    space = None if isinstance(env, gym.Wrapper) else getattr(env, "reward_space", None)
    if isinstance(space, gym.Space) and math.prod(space.shape or ()) > 1:
        raise UserError(
            f"{role}: the reward should be one number, but its reward_space has the shape "
            f"{space.shape}: {TO_COMBINE}. If its step combines them, set reward_space to None"
        )


def is_declared_nondeterministic(env: gym.Env[Any, Any]) -> bool:
    if env.spec is not None and env.spec.nondeterministic:
        return True
    name = "is_nondeterministic"
    return env.has_wrapper_attr(name) and bool(env.get_wrapper_attr(name))


def _play(env: gym.Env[Any, Any], codecs: Codecs, choose: Chooser) -> Iterator[object]:
    """Yield all that the environment answers, in a form that can be compared."""
    has_ended = True
    for step in range(PROBED_STEPS):
        if has_ended:
            observation, info = env.reset(seed=step)
            yield codecs.observations.encode(observation).tobytes()
        observation, paid, terminated, truncated, info = env.step(choose(env, observation, info))
        has_ended = bool(terminated or truncated)
        yield codecs.observations.encode(observation).tobytes(), one_reward(paid).hex(), has_ended


def _global_states() -> dict[str, object]:
    numpy_state = json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist)
    torch_state = torch.get_rng_state().numpy().tobytes()
    return {"np.random": numpy_state, "Python": random.getstate(), "torch": torch_state}


@contextmanager
def _global_generators_restored() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
