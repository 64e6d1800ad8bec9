"""Epsilon-greedy acting in every member's lanes at once."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from trl_unlearn.core.errors import MentorError, RunError, UserError
from trl_unlearn.core.interfaces import Array, Metrics, Policy, Stateful
from trl_unlearn.core.records import Transitions
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.core.state import State
from trl_unlearn.rollout.env_runner import Step
from trl_unlearn.rollout.supervisor import Supervisor
from trl_unlearn.rollout.vector import SyncVectorEnv, VectorEnv

# A stretch's records are held at once, and an interrupt waits for its end.
MAX_CHUNK = 256

Episode = tuple[int, float, int]


class Collects(Stateful, Protocol):
    def begin(self) -> None:
        """Make the first lane's first reset now."""

    def collect(self, steps_done: int, epsilons: Array) -> tuple[Transitions, list[Episode]]:
        """A step for each epsilon. Also gives each ended episode's member, return and length."""

    def add_metrics(self, metrics: list[Metrics]) -> list[Metrics]: ...


def random_choices(
    generators: Sequence[np.random.Generator], epsilons: Array, lanes: int, codecs: Codecs
) -> Array:
    """`[steps, members, lanes]`: an action where a lane explores, and -1 where it does not."""
    # Two draws a step, used or not, so that it does not matter how steps are grouped in calls.
    draws = np.stack([rng.random((len(epsilons), lanes, 2)) for rng in generators], 1)
    actions = (draws[..., 1] * codecs.actions.count).astype(np.int64)
    return np.where(draws[..., 0] < epsilons[:, None, None], actions, -1)


class Collector:
    """The fleet has each member's lanes in turn.

    A `supervisor` has the last word on each action, random ones included.
    """

    def __init__(
        self,
        vector_env: VectorEnv,
        generators: Sequence[np.random.Generator],
        policy: Policy,
        codecs: Codecs,
        supervisor: Supervisor | None = None,
    ) -> None:
        self._vector_env, self._generators, self._supervisor = vector_env, generators, supervisor
        self._policy, self._codecs = policy, codecs
        self._shape = len(generators), len(vector_env) // len(generators)
        self._failure: MentorError | None = None

    def begin(self) -> None:
        self._vector_env.begin()

    def collect(self, steps_done: int, epsilons: Array) -> tuple[Transitions, list[Episode]]:
        """If the mentor fails, the steps before that are returned, and the next call raises."""
        if self._failure:
            raise self._failure
        (members, lanes), supervisor = self._shape, self._supervisor
        choices = random_choices(self._generators, epsilons, lanes, self._codecs)
        if supervisor:
            supervisor.begin()

        records: list[Step] = []
        episodes = []
        for done, chosen in enumerate(choices.reshape(len(epsilons), -1).tolist()):
            try:
                for index, (record, finished) in enumerate(
                    self._vector_env.step(self._actions(chosen))
                ):
                    records.append(record)
                    if finished:
                        episodes.append((index // lanes, *finished))
            except MentorError as error:
                self._stop(error, steps_done + done + 1, 2 * choices[done:, 0].size)
                if not done:
                    return self.collect(steps_done, epsilons)
                break
            except (RunError, UserError) as error:
                raise RunError(f"at step {steps_done + done + 1}, {error}") from error
            if supervisor:
                supervisor.note(records[-members:])
        return self._to_transitions(records, len(records) // len(self._vector_env)), episodes

    def _actions(self, chosen: list[int]) -> list[int]:
        if min(chosen) >= 0 and not self._supervisor:
            return chosen
        observations = np.array(self._vector_env.observe()).reshape(*self._shape, -1)
        greedy = self._policy.act(observations).ravel().tolist()
        actions = [best if own < 0 else own for own, best in zip(chosen, greedy, strict=True)]
        if self._supervisor:
            assert isinstance(self._vector_env, SyncVectorEnv)
            proposed = np.reshape(actions, self._shape)
            actions = self._supervisor.choose(
                self._vector_env.lanes, observations, proposed
            ).tolist()
        return actions

    def _stop(self, error: MentorError, step: int, unused_draws: int) -> None:
        self._failure = MentorError(f"at step {step}, {error}")
        self._failure.__cause__ = error
        for rng in self._generators:
            assert isinstance(rng.bit_generator, np.random.PCG64)
            rng.bit_generator.advance(-unused_draws)

    def add_metrics(self, metrics: list[Metrics]) -> list[Metrics]:
        for own, count in zip(
            metrics, self._vector_env.catastrophes()[:: self._shape[1]], strict=True
        ):
            if count is not None:
                own.scalars["safety/catastrophes"] = count
        if self._supervisor:
            for own, more in zip(metrics, self._supervisor.take_metrics(), strict=True):
                own.update(more)
        return metrics

    def _to_transitions(self, records: list[Step], steps: int) -> Transitions:
        members, lanes = self._shape
        columns: dict[str, Any] = {}
        for name, values in zip(Step._fields, zip(*records, strict=True), strict=True):
            column = np.array(values, dtype=np.float32 if name == "reward" else None)
            by_step = column.reshape(steps, members, lanes, *column.shape[1:])
            columns[name] = torch.from_numpy(by_step.swapaxes(0, 1))
        return Transitions(**columns, batch_size=(members, steps, lanes))

    def member_state(self, member: int) -> State:
        supervised = (
            {"supervisor": self._supervisor.member_state(member)} if self._supervisor else {}
        )
        lanes = self._shape[1]
        return supervised | {
            "generator": self._generators[member].bit_generator.state,
            "lanes": {str(at): self._vector_env.state(member * lanes + at) for at in range(lanes)},
        }

    def load_member_state(self, member: int, state: State) -> None:
        self._generators[member].bit_generator.state = state["generator"]
        for at in range(lanes := self._shape[1]):
            self._vector_env.load_state(member * lanes + at, state["lanes"][str(at)])
        if self._supervisor:
            self._supervisor.load_member_state(member, state["supervisor"])
