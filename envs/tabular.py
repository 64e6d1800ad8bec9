"""Environments defined by transition and reward tables, which can be solved exactly."""

from bisect import bisect_right
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from trl_unlearn.core.errors import whole_number
from trl_unlearn.core.interfaces import Array
from trl_unlearn.envs import drawing


class Tables:
    """An MDP's arrays, validated once and shared by every copy of its environment."""

    def __init__(
        self,
        transitions: ArrayLike,
        rewards: ArrayLike,
        start: ArrayLike,
        terminal: ArrayLike | None = None,
    ) -> None:
        self.transitions, self.start = np.asarray(transitions, float), np.asarray(start, float)
        shape, rewards = self.transitions.shape, np.asarray(rewards, float)
        if len(shape) != 3 or shape[0] != shape[2] or not self.transitions.size:
            raise ValueError(f"transitions should be [states, actions, states], not {list(shape)}")
        if rewards.shape not in (shape, shape[:2]) or not np.isfinite(rewards).all():
            raise ValueError(f"rewards should be finite, and {list(shape[:2])} or {list(shape)}")
        self.rewards = np.broadcast_to(rewards.reshape(*shape[:2], -1), shape)
        self.terminal = self._dead_ends() if terminal is None else np.asarray(terminal, bool)
        if not self.start.shape == self.terminal.shape == shape[:1]:
            raise ValueError(f"start and terminal should be [{shape[0]}]")
        self.first = _cumulative("start", self.start, np.array(False))
        self.next = _cumulative("transitions", self.transitions, self.terminal[:, None]).ravel()

    def _dead_ends(self) -> Array:
        """Return a mask of the states from which no reward can be reached."""
        possible = self.transitions > 0
        leads_to = np.asarray(possible.any(1))
        newly = alive = (possible & (self.rewards != 0)).any((1, 2))
        while newly.any():
            newly = leads_to[:, newly].any(1) & ~alive
            alive = alive | newly
        dead: Array = ~alive
        return dead

    def __deepcopy__(self, _memo: object) -> "Tables":
        return self


def _cumulative(name: str, chances: Array, unused: Array) -> Array:
    sums = chances.cumsum(-1)
    is_valid = (np.abs(sums[..., -1] - 1) < 1e-4) & (chances >= 0).all(-1)
    if not (is_valid | unused).all():
        at = np.argwhere(~np.atleast_1d(is_valid | unused))[0].tolist() if is_valid.ndim else ""
        raise ValueError(f"{name}{at} should be chances that sum to 1")
    sums[~is_valid] = 1
    sums /= sums[..., -1:].copy()
    return sums


class TabularMdp(drawing.Drawn):
    """Samples episodes from `tables`. It observes the state's number, or its row of `features`."""

    def __init__(
        self,
        tables: Tables,
        horizon: int,
        features: Array | None = None,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(render_mode)
        self.tables, self.features = tables, features
        self.horizon = whole_number("horizon", horizon, 1, 10**9)
        self._states, self._actions, _ = tables.transitions.shape
        self.action_space = gym.spaces.Discrete(self._actions)
        self.observation_space = gym.spaces.Discrete(self._states)
        if features is not None:
            if features.ndim != 2 or len(features) != self._states:
                raise ValueError(f"features should be [{self._states}, d]")
            bound = float(np.abs(features).max()) + 1
            dtype = np.float64 if features.dtype == np.float64 else np.float32
            self.observation_space = gym.spaces.Box(-bound, bound, features.shape[1:], dtype)
        self._state = self._time = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._time = bisect_right(self.tables.first.data, self.np_random.random()), 0
        return self._observation(), {}

    def step(self, action: np.int64) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        tables, left = self.tables, self._state
        row = (left * self._actions + int(action)) * self._states
        chance = self.np_random.random()
        self._state = bisect_right(tables.next.data, chance, row, row + self._states) - row
        self._time += 1
        reward = tables.rewards.item(left, action, self._state)
        ended = tables.terminal.item(self._state)
        return self._observation(), reward, ended, not ended and self._time >= self.horizon, {}

    def draw(self) -> Array:
        """Draw the states, each shaded by its best action's mean reward."""
        best = np.einsum("san,san->sa", self.tables.transitions, self.tables.rewards).max(1)
        return drawing.states(best, self._state, f"Step {self._time}, in state {self._state}")

    def _observation(self) -> Any:
        if self.features is None:
            return self._state
        return self.features[self._state].astype(self.observation_space.dtype)


def river_swim(states: int = 6, horizon: int = 20, render_mode: str | None = None) -> TabularMdp:
    """Make RiverSwim: action 0 drifts to a small reward, action 1 swims upstream to a large one."""
    at = np.arange(whole_number("states", states, 2, 1000))
    transitions, rewards = np.zeros((states, 2, states)), np.zeros((states, 2))
    transitions[at, 0, np.maximum(at - 1, 0)] = 1
    for move, chance in ((-1, 0.05), (0, 0.6), (1, 0.35)):
        transitions[at[1:-1], 1, at[1:-1] + move] = chance
    transitions[0, 1, :2] = transitions[-1, 1, -2:] = 0.4, 0.6
    rewards[0, 0], rewards[-1, 1] = 0.005, 1
    return TabularMdp(Tables(transitions, rewards, at == 0), horizon, render_mode=render_mode)
