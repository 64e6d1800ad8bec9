"""How a collector chooses its actions while it trains."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.interfaces import Array, DevicePolicy, Policy


class Exploration(Protocol):
    """A policy with noise, which is drawn ahead of the steps that use it. It has no state.

    `envs` below counts every member's copies of the environment, one member after another.
    """

    def draw(self, generators: Sequence[np.random.Generator], steps: Array, copies: int) -> Array:
        """Draw the noise of these steps, `[steps, envs, ...]`, each member's from its generator.

        Each step must use up as many draws, so that it does not matter how steps are grouped.
        """

    def act(self, observe: Callable[[], Array], noise: list[Any]) -> list[Any]:
        """Return each env's encoded action. `observe` gives `[members, copies, size]`."""

    def act_batched(self, observations: Any, noise: Any, backend: Backend) -> Any:
        """Act on the backend's own arrays, and return `[envs, ...]`. It may run in a CUDA graph."""

    def level(self, step: int) -> float:
        """Return how much it explores at this step, for `train/exploration`."""


class EpsilonGreedy:
    """Takes one of `actions` at random with the chance `epsilon(steps)`, or else the policy's.

    Its noise is the random action, or -1 where there is none.
    """

    def __init__(self, policy: Policy, actions: int, epsilon: Callable[[Array], Array]) -> None:
        self._policy, self._actions, self._epsilon = policy, actions, epsilon
        self._on_device: Callable[[Any], Any] = (
            policy.choose if isinstance(policy, DevicePolicy) else policy.act
        )

    def draw(self, generators: Sequence[np.random.Generator], steps: Array, copies: int) -> Array:
        draws = np.concatenate([rng.random((len(steps), copies, 2)) for rng in generators], 1)
        actions = (draws[..., 1] * self._actions).astype(np.int64)
        return np.where(draws[..., 0] < self._epsilon(steps)[:, None], actions, -1)

    def act(self, observe: Callable[[], Array], noise: list[int]) -> list[int]:
        if min(noise) >= 0:
            return noise
        greedy = self._policy.act(observe()).ravel().tolist()
        return [best if own < 0 else own for own, best in zip(noise, greedy, strict=True)]

    def act_batched(self, observations: Any, noise: Any, backend: Backend) -> Any:
        greedy = self._on_device(observations) if backend.device else self._policy.act(observations)
        return backend.xp.where(noise < 0, greedy.reshape(-1), noise)

    def level(self, step: int) -> float:
        return float(self._epsilon(np.array(step)))


class MaskedEpsilonGreedy:
    """`EpsilonGreedy` among the legal actions, whose mask is the part `mask` of an encoded row.

    Its noise is a number from 0 to 1 that picks a legal action, or -1 where the policy acts.
    """

    def __init__(self, policy: Policy, mask: slice, epsilon: Callable[[Array], Array]) -> None:
        self._policy, self._mask, self._epsilon = policy, mask, epsilon

    def draw(self, generators: Sequence[np.random.Generator], steps: Array, copies: int) -> Array:
        draws = np.concatenate([rng.random((len(steps), copies, 2)) for rng in generators], 1)
        return np.where(draws[..., 0] < self._epsilon(steps)[:, None], draws[..., 1], -1)

    def act(self, observe: Callable[[], Array], noise: list[float]) -> list[int]:
        rows = observe()
        actions = self._policy.act(rows).ravel().tolist() if min(noise) < 0 else [0] * len(noise)
        masks = rows[..., self._mask].reshape(len(noise), -1)
        for env, pick in enumerate(noise):
            if pick >= 0:
                (legal,) = masks[env].nonzero()
                actions[env] = int(legal[int(pick * len(legal))])
        return actions

    def act_batched(self, observations: Any, noise: Any, backend: Backend) -> Any:
        raise NotImplementedError("no task with action masks has a batched form")

    def level(self, step: int) -> float:
        return float(self._epsilon(np.array(step)))


class InTurns:
    """An exploration for `copies` that step at once, so that one turn is that many steps."""

    def __init__(self, exploration: Exploration, copies: int) -> None:
        self._exploration, self._copies = exploration, copies

    def draw(self, generators: Sequence[np.random.Generator], steps: Array, copies: int) -> Array:
        return self._exploration.draw(generators, steps * self._copies, copies)

    def act(self, observe: Callable[[], Array], noise: list[Any]) -> list[Any]:
        return self._exploration.act(observe, noise)

    def act_batched(self, observations: Any, noise: Any, backend: Backend) -> Any:
        return self._exploration.act_batched(observations, noise, backend)

    def level(self, step: int) -> float:
        return self._exploration.level(step)
