"""Steps copies of an environment in Gymnasium's vector workers."""

import functools
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.state import State
from trl_unlearn.rollout.env_runner import EnvRunner
from trl_unlearn.rollout.vector import Stepped, SyncVectorEnv


class _Worker(gym.Env[Any, Any]):
    """Some of the env runners, as the one environment that a vector worker holds.

    It is driven by `call`. The vector's own `step` would give each environment a process.
    """

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, make_runner: Callable[[int], EnvRunner], numbers: range) -> None:
        self._make_runner, self._numbers = make_runner, numbers
        self._vector_env = SyncVectorEnv([])

    def _start(self) -> list[None]:
        # A signal to the whole process group is for the trainer, which saves and then closes us.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        torch.set_num_threads(1)
        self._vector_env = SyncVectorEnv([self._make_runner(number) for number in self._numbers])
        return []

    def do(self, name: str, *arguments: Any) -> Any:
        """Call a method. An error is returned, or the vector would print it and stop the worker."""
        try:
            return getattr(self, f"_{name}")(*arguments)
        except (RunError, UserError) as error:
            return error
        except Exception as error:
            return RunError(f"a worker's environment raised {type(error).__name__}: {error}")

    def _begin(self) -> list[None]:
        if 0 in self._numbers:
            self._vector_env.begin()
        return []

    def _observe(self) -> list[Array]:
        return self._vector_env.observe()

    def _step(self, actions: Sequence[Any]) -> list[Stepped]:
        return self._vector_env.step(actions[self._numbers.start : self._numbers.stop])

    def _catastrophes(self) -> list[int | None]:
        return self._vector_env.catastrophes()

    def _state(self, index: int) -> list[State]:
        own = index - self._numbers.start
        return [_for_a_pipe(self._vector_env.state(own))] if index in self._numbers else []

    def _load_state(self, index: int, state: State) -> list[None]:
        if index in self._numbers:
            self._vector_env.load_state(index - self._numbers.start, _from_a_pipe(state))
        return []

    def close(self) -> None:
        for runner in self._vector_env.runners:
            runner.close()


def _for_a_pipe(state: State) -> State:
    """Turn tensors into arrays, since torch would send each through shared memory."""
    return {key: v.numpy() if isinstance(v, torch.Tensor) else v for key, v in state.items()}


def _from_a_pipe(state: State) -> State:
    return {key: torch.tensor(v) if isinstance(v, np.ndarray) else v for key, v in state.items()}


@contextmanager
def _noticing_a_death() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError) as error:
        raise RunError("a worker process has died") from error


class SubprocVectorEnv:
    """A `SyncVectorEnv` of `envs` runners, divided among worker processes that make their own."""

    def __init__(self, make_runner: Callable[[int], EnvRunner], envs: int, workers: int) -> None:
        self._envs, workers = envs, min(workers, envs)
        shares = [range(envs * n // workers, envs * (n + 1) // workers) for n in range(workers)]
        makers = [functools.partial(_Worker, make_runner, share) for share in shares]
        self._vector: Any = gym.vector.AsyncVectorEnv(makers, shared_memory=False)
        self._seen: list[Array] | None = None
        self._is_busy, self._owner = False, os.getpid()
        self._do("start")

    def _do(self, name: str, *arguments: Any) -> list[Any]:
        self._send(name, *arguments)
        return self._receive()

    def _send(self, name: str, *arguments: Any) -> None:
        self._is_busy = True
        with _noticing_a_death():
            self._vector.call_async("do", name, *arguments)

    def _receive(self) -> list[Any]:
        with _noticing_a_death():
            answers = self._vector.call_wait()
        self._is_busy = False
        for error_ in (each for each in answers if isinstance(each, Exception)):
            raise error_
        return [each for own in answers for each in own]

    def __len__(self) -> int:
        return self._envs

    def begin(self) -> None:
        self._do("begin")

    def observe(self) -> list[Array]:
        return self._seen or self._do("observe")

    def step(self, actions: Sequence[Any]) -> list[Stepped]:
        return self.begin_step(actions)()

    def begin_step(self, actions: Sequence[Any]) -> Callable[[], list[Stepped]]:
        """Set the workers stepping, and return a function that waits for them."""
        self._send("step", actions)
        return self._finish_step

    def _finish_step(self) -> list[Stepped]:
        stepped: list[Stepped] = self._receive()
        needs_a_reset = any(finished for _, finished in stepped)
        self._seen = None if needs_a_reset else [step.next_observation for step, _ in stepped]
        return stepped

    def catastrophes(self) -> list[int | None]:
        return self._do("catastrophes")

    def state(self, index: int) -> State:
        return _from_a_pipe(*self._do("state", index))

    def load_state(self, index: int, state: State) -> None:
        self._seen = None
        self._do("load_state", index, _for_a_pipe(state))

    def close(self) -> None:
        if os.getpid() != self._owner:  # A later vector env's workers inherit this one.
            return
        if not self._is_busy:
            with suppress(EOFError, ConnectionError):
                self._vector.close()
        for process in self._vector.processes:
            process.kill()
            process.join()
        self._vector.closed = True
