"""The job of a sharded agent: bring every shard to the next snapshot, and combine them.

A shard whose snapshot is already there is not trained. So a deletion is a run from step 0 that
keeps the snapshots which the person had no part in, and what it writes is what a run without
that person writes.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from trl_unlearn.core.errors import RunError
from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.core.state import State
from trl_unlearn.methods.sharded.ensemble import ShardEnsemble
from trl_unlearn.methods.sharded.partition import Sharding
from trl_unlearn.methods.sharded.shard_trainer import Shard, ShardTrainer, pretrained_starts
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.snapshots import Snapshots, snapshot_name, stops

# These are summed over the shards, and the rest are averaged.
COUNTS = ("mentor/queries", "mentor/regret", "safety/catastrophes")


class ShardedJob:
    """Trains the shards of each seed's ensemble. `step` moves from one snapshot to the next.

    `stores` has each seed's snapshots, and `folders` get a copy of any start that it trains. With
    a `part`, it trains only those of the shards, and leaves the rest to other processes.
    """

    def __init__(
        self,
        sharding: Sharding,
        ensembles: Sequence[ShardEnsemble],
        stores: Sequence[Snapshots],
        folders: Sequence[RunFolder] = (),
        part: slice = slice(None),
    ) -> None:
        self.step, self._sharding, self._folders = 0, sharding, folders
        self._ensembles, self._stores = ensembles, stores
        self._shards = [
            Shard(ensemble.seed, number, store)
            for ensemble, store in zip(ensembles, stores, strict=True)
            for number in ensemble.numbers
        ][part]
        self._trainer: ShardTrainer | None = None
        self._trainer_is_at: tuple[list[Shard], list[int]] | None = None
        self._work: Iterator[None] | None = None

    def advance(self, limit: int) -> None:
        self._work = self._work or self._reach(limit)
        for _ in self._work:
            return
        self._work, self.step = None, limit

    def train_to(self, step: int) -> None:
        """Make every snapshot up to `step`, without a trainer's logs and checkpoints."""
        for stop in stops(step, self._sharding.config.snapshot_every):
            while self.step < stop:
                self.advance(stop)

    def _reach(self, step: int) -> Iterator[None]:
        sharding = self._sharding
        behind = [
            each for each in self._shards if snapshot_name(each.number, step) not in each.store
        ]
        if not behind:
            return
        *earlier, _ = stops(step, sharding.config.snapshot_every)
        if self._trainer is None or self._trainer_is_at != (behind, earlier):
            self._trainer = None  # Its memory is free before the next one's is taken.
            pretraining = pretrained_starts(sharding, behind, self._folders)
            starts = [] if earlier else (yield from pretraining)
            self._trainer = ShardTrainer(sharding, behind, earlier, starts)
        yield from self._trainer.train(step)
        for shard, snapshot in zip(behind, self._trainer.snapshots(), strict=True):
            shard.store.save(snapshot_name(shard.number, step), snapshot)
        self._trainer_is_at = (behind, [*earlier, step])

    def _ensemble(self, member: int) -> ShardEnsemble:
        if self.step:
            self._ensembles[member].load(self._stores[member], self.step)
        return self._ensembles[member]

    def take_metrics(self) -> list[Metrics]:
        metrics = []
        for ensemble, store in zip(self._ensembles, self._stores, strict=True):
            names = (snapshot_name(number, self.step) for number in ensemble.numbers)
            by_shard = [store.load(name, tensors=False)["readings"] for name in names]
            metrics.append(Metrics(_over_shards(by_shard)))
        return metrics

    def evaluate(self) -> list[Metrics]:
        try:
            return [self._ensemble(member).evaluate() for member in range(len(self._ensembles))]
        except RunError as error:
            raise RunError(f"at step {self.step}, {error}") from error

    def facts(self, member: int) -> State:
        log = self._sharding.log
        return {"data": {"train": {"steps": len(log), "users": len(log.users)}}} if log else {}

    def model(self, member: int) -> State:
        return self._ensemble(member).model() | {"step": self.step}

    def member_state(self, member: int) -> State:
        """Return nothing, since the snapshots have it all."""
        return {}

    def load_member_state(self, member: int, state: State) -> None:
        pass


def _over_shards(metrics: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Combine each tag over the shards that have it: one may have ended no episode."""
    tags = sorted({tag for own in metrics for tag in own})
    values = {tag: [own[tag] for own in metrics if tag in own] for tag in tags}
    return {tag: (sum if tag in COUNTS else statistics.fmean)(values[tag]) for tag in tags}
