"""The job of a sharded agent: bring every shard to the next snapshot, and average them.

A shard whose snapshot is already there is not trained. So a deletion is a run from step 0 that
keeps the snapshots which the person had no part in, and what it writes is what a run without
that person writes.
"""

import statistics
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from trl_unlearn.core.errors import RunError
from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.core.state import State
from trl_unlearn.store.snapshots import Snapshots, snapshot_name, stops

# These are summed over the shards, and the rest are averaged.
COUNTS = ("mentor/queries", "mentor/regret", "safety/catastrophes")


class Shard(NamedTuple):
    """`member` is the place of its seed among those trained together."""

    member: int
    number: int


class ShardTrainer(Protocol):
    """Shards that train in one batched pass."""

    def train(self, step: int) -> Iterator[None]:
        """Work up to the snapshot at `step`, yielding between short stretches."""

    def snapshots(self) -> list[State]:
        """Each has `readings`, and its weights under `job/learner/weights`."""


class Ensemble(Protocol):
    """One seed's shards, as the agent that ships."""

    @property
    def numbers(self) -> Sequence[int]: ...

    def load(self, snapshots: Sequence[State]) -> None: ...

    def evaluate(self) -> Metrics: ...

    def model(self) -> State: ...


# Makes a crew that goes on from its snapshots at these steps. It may have long work to do first.
TrainerFactory = Callable[
    [Sequence[Shard], Sequence[Snapshots], Sequence[int]], Generator[None, None, ShardTrainer]
]


class ShardedJob:
    """`step` moves from one snapshot to the next. `stores` has one for each seed."""

    def __init__(
        self,
        ensembles: Sequence[Ensemble],
        make_trainer: TrainerFactory,
        every: int,
        facts: State,
        stores: Sequence[Snapshots],
    ) -> None:
        self.step = 0
        self.stores = stores
        self._ensembles, self._make_trainer, self._every, self._facts = (
            ensembles,
            make_trainer,
            every,
            facts,
        )
        self._shards = [
            Shard(member, number) for member, own in enumerate(ensembles) for number in own.numbers
        ]
        self._trainer: ShardTrainer | None = None
        self._trainer_is_at: tuple[list[Shard], list[int]] | None = None
        self._work: Iterator[None] | None = None

    def keep_to(self, part: int, parts: int) -> None:
        """Train one part of the shards, and leave the rest to other processes."""
        self._shards = self._shards[part::parts]

    def advance(self, limit: int) -> None:
        self._work = self._work or self._reach(limit)
        for _ in self._work:
            return
        self._work, self.step = None, limit

    def _reach(self, step: int) -> Iterator[None]:
        behind = [
            shard
            for shard in self._shards
            if snapshot_name(shard.number, step) not in self.stores[shard.member]
        ]
        if not behind:
            return
        *earlier, _ = stops(step, self._every)
        if self._trainer is None or self._trainer_is_at != (behind, earlier):
            self._trainer = None  # Its memory is free before the next one's is taken.
            self._trainer = yield from self._make_trainer(behind, self.stores, earlier)
        yield from self._trainer.train(step)
        for shard, snapshot in zip(behind, self._trainer.snapshots(), strict=True):
            self.stores[shard.member].save(snapshot_name(shard.number, step), snapshot)
        self._trainer_is_at = (behind, [*earlier, step])

    def _latest(self, member: int, *, tensors: bool) -> list[State]:
        names = (snapshot_name(number, self.step) for number in self._ensembles[member].numbers)
        return [self.stores[member].load(name, tensors=tensors) for name in names]

    def _ensemble(self, member: int) -> Ensemble:
        if self.step:
            self._ensembles[member].load(self._latest(member, tensors=True))
        return self._ensembles[member]

    def take_metrics(self) -> list[Metrics]:
        return [
            Metrics(
                _over_shards([each["readings"] for each in self._latest(member, tensors=False)])
            )
            for member in range(len(self._ensembles))
        ]

    def evaluate(self) -> list[Metrics]:
        try:
            return [self._ensemble(member).evaluate() for member in range(len(self._ensembles))]
        except RunError as error:
            raise RunError(f"at step {self.step}, {error}") from error

    def facts(self, member: int) -> State:
        return self._facts

    def model(self, member: int) -> State:
        return self._ensemble(member).model() | {"step": self.step}

    def member_state(self, member: int) -> State:
        """The snapshots have it all."""
        return {}

    def load_member_state(self, member: int, state: State) -> None:
        pass


def _over_shards(metrics: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Over those that have each tag: one may have ended no episode."""
    tags = sorted({tag for own in metrics for tag in own})
    values = {tag: [own[tag] for own in metrics if tag in own] for tag in tags}
    return {tag: (sum if tag in COUNTS else statistics.fmean)(values[tag]) for tag in tags}
