"""Steps one copy of an environment through one episode after another."""

import logging
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Array, Mentor
from trl_unlearn.core.people import Visit
from trl_unlearn.core.rewards import one_reward
from trl_unlearn.core.state import State
from trl_unlearn.rollout.probes import is_declared_nondeterministic

logger = logging.getLogger(__name__)

LARGEST_REWARD = float(np.finfo(np.float32).max)


class Step(NamedTuple):
    """One step's record, with its observations and action encoded."""

    observation: Array
    action: Any
    reward: float
    next_observation: Array
    terminated: bool
    truncated: bool
    user: int
    episode: int


class EnvSlot(NamedTuple):
    """One copy's place in a run: the visit that each episode is, and its name in messages."""

    visits: Callable[[int], Visit]
    name: str


class EnvRunner:
    """Steps and resets one environment, and can be saved in the middle of an episode.

    An environment cannot be saved without pickle. Its reset seed and the actions since then can,
    and playing those again restores any environment that depends on nothing else. If `careful`, it
    plays an action again only on the very observation that it was taken on.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        codecs: Codecs,
        visits: Callable[[int], Visit],
        name: str,
        careful: bool = False,
    ) -> None:
        self._careful = careful
        self._checksums: list[int] = []
        self.name = name
        self._env, self._codecs, self._visits = env, codecs, visits
        self._episode = 0
        self._actions: list[Any] = []
        self._return = 0.0
        self._observation: Array | None = None
        self._raw: Any = None
        # None until the environment says whether a step was one.
        self.catastrophes: int | None = None

    def observe(self) -> Array:
        """Return the observation to act on. An episode begins only once this is needed."""
        if self._observation is None:
            self._visit = self._visits(self._episode)
            self._raw, _ = self._env.reset(seed=self._visit.reset_seed, options=self._visit.options)
            self._observation = self._codecs.observations.encode(self._raw)
        return self._observation

    def ask(self, mentor: Mentor) -> Any:
        self.observe()
        return mentor(self._env, self.name, self._raw)

    def step(self, action: Any) -> tuple[Step, tuple[float, int] | None]:
        """Take an encoded action. Return its record, and any ended episode's return and length."""
        observation = self.observe()
        taken = self._codecs.actions.decode(action)
        self._raw, paid, terminated, truncated, info = self._env.step(taken)
        if info and "catastrophe" in info:
            self.catastrophes = (self.catastrophes or 0) + bool(info["catastrophe"])
        reward = paid if type(paid) is float else one_reward(paid)
        if not abs(reward) <= LARGEST_REWARD:
            raise RunError(f"the reward is not finite ({reward})")
        self._observation = self._codecs.observations.encode(self._raw)
        self._actions.append(action)
        if self._careful:
            self._checksums.append(zlib.crc32(observation.tobytes()))
        self._return += reward
        record = Step(
            observation,
            action,
            reward,
            self._observation,
            bool(terminated),
            bool(truncated),
            self._visit.user,
            self._episode,
        )
        if not (terminated or truncated):
            return record, None
        finished = (self._return, len(self._actions))
        self._move_to(self._episode + 1)
        return record, finished

    def close(self) -> None:
        self._env.close()

    def _move_to(self, episode: int) -> None:
        self._episode, self._actions, self._return, self._observation = episode, [], 0.0, None
        self._checksums = []

    def state(self) -> State:
        state: State = {"episode": self._episode}
        if self.catastrophes is not None:
            state["catastrophes"] = self.catastrophes
        if not self._actions:
            return state
        if self._careful:
            state["checksums"] = torch.tensor(self._checksums)
        return state | {
            "actions": torch.from_numpy(np.array(self._actions, self._codecs.actions.dtype)),
            "return": self._return,
            "observation": torch.from_numpy(self.observe()),
        }

    def load_state(self, state: State) -> None:
        self._move_to(state["episode"])
        catastrophes = state.get("catastrophes")
        if "actions" in state and not self._replays(state):
            logger.warning(
                "%s cannot be put back in the middle of its episode, so a new one starts; "
                "the run will differ from an unbroken one",
                self.name,
            )
            self._move_to(state["episode"] + 1)
            if self.catastrophes:  # The attempt did harm of its own.
                catastrophes = self.catastrophes + (catastrophes or 0)
        self.catastrophes = catastrophes

    def _replays(self, state: State) -> bool:
        if is_declared_nondeterministic(self._env):
            return False
        expected = state["checksums"].tolist() if "checksums" in state else None
        try:
            for at, action in enumerate(state["actions"].tolist()):
                if expected and zlib.crc32(self.observe().tobytes()) != expected[at]:
                    return False
                if self.step(action)[1]:
                    return False
        except (RunError, UserError):
            return False
        same_place = np.array_equal(self.observe(), state["observation"].numpy())
        return same_place and self._return == state["return"]
