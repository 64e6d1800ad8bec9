"""Steps a simulator, and then puts it where the target would have been."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.state import State
from trl_unlearn.envs.settable import setter_of
from trl_unlearn.rollout.env_runner import EnvRunner, EnvSlot, Step

# Returns the observation from which an episode goes on after this step.
Steer = Callable[[Step], Array]


class SteeredRunner(EnvRunner):
    """An `EnvRunner` whose episodes go where `steer` says. Its records are the simulator's own.

    `steer` may change with time, so a saved episode has where each step was moved to.
    """

    def __init__(self, env: gym.Env[Any, Any], codecs: Codecs, slot: EnvSlot, steer: Steer) -> None:
        super().__init__(env, codecs, *slot)
        self._set, self._steer = setter_of(env), steer
        self._path: list[Array] = []

    def step(self, action: Any) -> tuple[Step, tuple[float, int] | None]:
        record, finished = super().step(action)
        if not finished:
            self._observation = moved = self._steer(record)
            self._path.append(moved)
            if self._set and not np.array_equal(moved, record.next_observation):
                self._set(moved[: self._codecs.observations.size].copy())
        return record, finished

    def _move_to(self, episode: int) -> None:
        super()._move_to(episode)
        self._path = []

    def state(self) -> State:
        path = {"path": torch.from_numpy(np.array(self._path))} if self._path else {}
        return super().state() | path

    def load_state(self, state: State) -> None:
        steer, path = self._steer, iter(state["path"].numpy().copy() if "path" in state else ())
        self._steer = lambda _record: next(path)
        try:
            super().load_state(state)
        finally:
            self._steer = steer
