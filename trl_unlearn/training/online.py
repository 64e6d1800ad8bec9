"""The job of an agent that learns while it acts: a few steps, then a burst of updates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trl_unlearn.core.errors import RunError
from trl_unlearn.core.interfaces import Array, Evaluator, Learner, Memory, Readings, Rows, Stateful
from trl_unlearn.core.state import State
from trl_unlearn.ops.schedules import next_multiple
from trl_unlearn.training.averages import Averages
from trl_unlearn.training.collector import Collector
from trl_unlearn.training.shipping import Shipping

# A stretch's records are held at once, and an interrupt waits for its end.
MAX_STRETCH = 256


@dataclass(frozen=True)
class Stream:
    """Experience from one environment: the target, or the source."""

    collector: Collector
    memory: Memory
    exploration: Callable[[Array], Array]


@dataclass(frozen=True)
class Cadence:
    """The first three are in environment steps. A burst is sampled in passes, to bound memory."""

    warmup: int
    train_every: int
    target_every: int
    updates: int
    updates_per_pass: int
    batch_size: int


class OnlineJob:
    """`names` are the members', for messages. A `target` that is only rows is a log."""

    def __init__(
        self,
        names: Sequence[str],
        learner: Learner,
        target: Stream | Rows,
        source: Stream | None,
        cadence: Cadence,
        evaluators: Sequence[Evaluator],
        shipping: Shipping,
    ) -> None:
        self.step = 0
        self.target, self.source = target if isinstance(target, Stream) else None, source
        self._target_rows = target.memory if isinstance(target, Stream) else target
        self._names, self._learner, self._cadence = names, learner, cadence
        self._evaluators, self._shipping = evaluators, shipping
        self._averages = Averages(len(names))
        self._parts: dict[str, Stateful] = {
            "shipping": shipping,
            "learner": learner,
            "averages": self._averages,
            "target_replay": self._target_rows,
        }
        if self.target is not None:
            self._parts["target"] = self.target.collector
        if source is not None:
            self._parts |= {"source": source.collector, "source_replay": source.memory}

    def advance(self, limit: int) -> None:
        cadence = self._cadence
        end = min(limit, next_multiple(self.step, cadence.train_every), self.step + MAX_STRETCH)
        if self.target is not None:
            self._collect(self.target, end, "train/")
        if self.source is not None:
            self._collect(self.source, end, "train/source_")
        self.step = end

        if end % cadence.train_every == 0 and end > cadence.warmup:
            # Weights change only in bursts, so a sync that fell due since the last can wait.
            if next_multiple(end - cadence.train_every, cadence.target_every) <= end:
                self._learner.sync_target_network()
            for done in range(0, cadence.updates, cadence.updates_per_pass):
                self._update(min(cadence.updates_per_pass, cadence.updates - done))

    def _collect(self, stream: Stream, end: int, prefix: str) -> None:
        epsilons = stream.exploration(np.arange(self.step, end))
        transitions, episodes = stream.collector.collect(self.step, epsilons)
        stream.memory.add(transitions)
        for member, episode_return, length in episodes:
            self._averages.add(member, prefix + "return", episode_return)
            self._averages.add(member, prefix + "episode_length", length)

    def _update(self, updates: int) -> None:
        rows = updates * self._cadence.batch_size
        source = None if self.source is None else self.source.memory.sample(rows)
        measured = self._learner.update(self._target_rows.sample(rows), source, updates)
        # One transfer from the device for the whole pass.
        totals = torch.stack(list(measured.values())).cpu().numpy().sum(-1, dtype=float)
        for tag, by_member in zip(measured, totals.tolist(), strict=True):
            for member, total in enumerate(by_member):
                if not np.isfinite(total):
                    raise RunError(
                        f"at step {self.step}, {tag} of {self._names[member]} is not finite "
                        f"({total}); a lower lr or smaller rewards may help"
                    )
                self._averages.add(member, tag, total, updates)

    def take_readings(self) -> list[Readings]:
        readings = self._averages.take()
        if self.target is not None:
            epsilon = self.target.exploration(np.array(self.step)).item()
            for member in readings:
                member.scalars["train/exploration"] = epsilon
        return readings

    def evaluate(self) -> list[Readings]:
        readings = [Readings() for _ in self._names]
        try:
            for evaluator in self._evaluators:
                for member, more in zip(readings, evaluator(), strict=True):
                    member.update(more)
        except RunError as error:
            raise RunError(f"at step {self.step}, {error}") from error
        self._shipping.consider(self.step, readings)
        return readings

    def facts(self, member: int) -> State:
        return {}

    def model(self, member: int) -> State:
        return self._shipping.model(self.step, member)

    def member_state(self, member: int) -> State:
        # A loss is measured before its update, so it says nothing of the very last one.
        if not all(each.cpu().isfinite().all() for each in self._learner.weights(member).values()):
            raise RunError(
                f"at step {self.step}, the weights of {self._names[member]} are not finite; "
                "a lower lr may help"
            )
        return {name: part.member_state(member) for name, part in self._parts.items()}

    def load_member_state(self, member: int, state: State) -> None:
        for name, part in self._parts.items():
            part.load_member_state(member, state[name])
