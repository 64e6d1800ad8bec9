"""Collects training experience in every member's copies of an environment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import MentorError, RunError, UserError
from trl_unlearn.core.interfaces import Array, Metrics
from trl_unlearn.core.records import Transitions
from trl_unlearn.core.state import State
from trl_unlearn.rollout.env_runner import Step
from trl_unlearn.rollout.exploration import Exploration
from trl_unlearn.rollout.supervisor import Supervisor
from trl_unlearn.rollout.vector import SyncVectorEnv
from trl_unlearn.rollout.workers import SubprocVectorEnv

# A chunk's records are held at once, and an interrupt waits for its end.
MAX_CHUNK = 256

# An ended episode's member, return and length.
Episode = tuple[int, float, int]


@contextmanager
def _naming_the_step(taken: int) -> Iterator[None]:
    try:
        yield
    except (RunError, UserError) as error:
        raise RunError(f"at step {taken + 1}, {error}") from error


class Collector:
    """Collects from a vector env that has each member's copies in turn.

    A `supervisor` has the last word on each action, random ones included.
    """

    def __init__(
        self,
        vector_env: SyncVectorEnv | SubprocVectorEnv,
        generators: Sequence[np.random.Generator],
        exploration: Exploration,
        codecs: Codecs,
        supervisor: Supervisor | None = None,
    ) -> None:
        self._vector_env, self._generators, self._supervisor = vector_env, generators, supervisor
        self.exploration = exploration
        self._dtypes = {"action": codecs.actions.dtype, "reward": np.dtype(np.float32)}
        self._shape = len(generators), len(vector_env) // len(generators)
        self._failure: MentorError | None = None

    def begin(self) -> None:
        """Make the first copy's first reset now."""
        self._vector_env.begin()

    def collect(self, start: int, end: int) -> tuple[Transitions, list[Episode]]:
        """Take the steps from `start` to `end` in every copy.

        If the mentor fails, the steps before that are returned, and the next call raises.
        """
        if self._failure:
            raise self._failure
        (members, copies), supervisor = self._shape, self._supervisor
        act, observe, rng_states = self.exploration.act, self._observe, []
        if supervisor:
            supervisor.begin()
            act, rng_states = self._supervised, [r.bit_generator.state for r in self._generators]

        records: list[Step] = []
        episodes = []
        for step, noise in enumerate(self._draw(start, end).tolist(), start):
            try:
                stepped = self._vector_env.step(act(observe, noise))
            except MentorError as error:
                self._stop(error, rng_states, start, step)
                if step == start:
                    return self.collect(start, end)
                break
            except (RunError, UserError) as error:
                raise RunError(f"at step {step + 1}, {error}") from error
            for index, (record, finished) in enumerate(stepped):
                records.append(record)
                if finished:
                    episodes.append((index // copies, *finished))
            if supervisor:
                supervisor.note(records[-members:])
        return self._to_transitions(records, len(records) // len(self._vector_env)), episodes

    def begin_turn(self, turn: int) -> Callable[[], tuple[Transitions, list[Episode]]]:
        """Choose one step's actions in every copy, and return a function that gives its records."""
        copies = self._shape[1]
        with _naming_the_step(turn * copies):
            (noise,) = self._draw(turn, turn + 1).tolist()
            wait = self._vector_env.begin_step(self.exploration.act(self._observe, noise))

        def finish() -> tuple[Transitions, list[Episode]]:
            with _naming_the_step(turn * copies):
                records, endings = zip(*wait(), strict=True)
            episodes = [(at // copies, own[0], own[1]) for at, own in enumerate(endings) if own]
            return self._to_transitions(list(records), 1), episodes

        return finish

    def _draw(self, start: int, end: int) -> Array:
        return self.exploration.draw(self._generators, np.arange(start, end), self._shape[1])

    def _observe(self) -> Array:
        return np.array(self._vector_env.observe()).reshape(*self._shape, -1)

    def _supervised(self, observe: Callable[[], Array], noise: list[Any]) -> list[Any]:
        assert self._supervisor is not None
        assert isinstance(self._vector_env, SyncVectorEnv)
        observations = observe()
        proposed = np.array(
            self.exploration.act(lambda: observations, noise), self._dtypes["action"]
        )
        proposed = proposed.reshape(*self._shape, *proposed.shape[1:])
        return self._supervisor.choose(self._vector_env.runners, observations, proposed)

    def _stop(self, error: MentorError, rng_states: Sequence[Any], start: int, step: int) -> None:
        """Leave the generators as if only the steps from `start` to `step` had been drawn for."""
        self._failure = MentorError(f"at step {step + 1}, {error}")
        self._failure.__cause__ = error
        for rng, state in zip(self._generators, rng_states, strict=True):
            rng.bit_generator.state = state
        self._draw(start, step)

    def add_metrics(self, metrics: list[Metrics]) -> list[Metrics]:
        counts, copies = self._vector_env.catastrophes(), self._shape[1]
        for at, own in enumerate(metrics):
            if known := [each for each in counts[at * copies :][:copies] if each is not None]:
                own.scalars["safety/catastrophes"] = sum(known)
        if self._supervisor:
            for own, more in zip(metrics, self._supervisor.take_metrics(), strict=True):
                own.update(more)
        return metrics

    def _to_transitions(self, records: list[Step], steps: int) -> Transitions:
        members, copies = self._shape
        columns: dict[str, Any] = {}
        for name, values in zip(Step._fields, zip(*records, strict=True), strict=True):
            column = np.array(values, self._dtypes.get(name))
            by_step = column.reshape(steps, members, copies, *column.shape[1:])
            columns[name] = torch.from_numpy(by_step.swapaxes(0, 1))
        return Transitions(**columns, batch_size=(members, steps, copies))

    def member_state(self, member: int) -> State:
        supervisor, copies = self._supervisor, self._shape[1]
        supervised = {"supervisor": supervisor.member_state(member)} if supervisor else {}
        runners = {str(at): self._vector_env.state(member * copies + at) for at in range(copies)}
        generator = self._generators[member].bit_generator.state
        return supervised | {"generator": generator, "lanes": runners}

    def load_member_state(self, member: int, state: State) -> None:
        self._generators[member].bit_generator.state = state["generator"]
        for at in range(copies := self._shape[1]):
            self._vector_env.load_state(member * copies + at, state["lanes"][str(at)])
        if self._supervisor:
            self._supervisor.load_member_state(member, state["supervisor"])
