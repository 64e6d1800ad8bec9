"""The job of a sharded agent: bring every shard to the next snapshot, and combine them.

A shard whose snapshot is already there is not trained. So a deletion is a run from step 0 that
keeps the snapshots which the person had no part in, and what it writes is what a run without
that person writes.
"""

import functools
import logging
import statistics
from collections.abc import Iterator, Mapping, Sequence

from trl_unlearn.agents.masking import masked
from trl_unlearn.agents.mentor.gate import Gate
from trl_unlearn.core.errors import RunError
from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.core.state import State, as_tensors, copy_into
from trl_unlearn.data.log_schema import COLUMNS
from trl_unlearn.methods.off_policy.algorithms import algorithm_of
from trl_unlearn.methods.rl.evaluators import make_evaluators
from trl_unlearn.methods.sharded.divergence import divergence, value_range
from trl_unlearn.methods.sharded.held_out import estimated_metrics, is_estimate_due
from trl_unlearn.methods.sharded.partition import Sharding
from trl_unlearn.methods.sharded.shard_trainer import (
    Shard,
    ShardTrainer,
    pretraining_phase,
    start_of,
)
from trl_unlearn.store.snapshots import Snapshots, snapshot_name, stops
from trl_unlearn.training import devices
from trl_unlearn.training.phase import complete

logger = logging.getLogger(__name__)

# These are summed over the shards, and the rest are averaged.
COUNTS = ("mentor/queries", "mentor/regret", "safety/catastrophes")


class ShardEnsemble:
    """One seed's shards, combined into the agent that is evaluated and saved.

    Any gate has all their answers. It is made afresh from the snapshots, and no shard reads it.
    """

    def __init__(self, sharding: Sharding, seed: int) -> None:
        self.seed, self.numbers = seed, sharding.shards(seed)
        self._description, config = sharding.description, sharding.config
        self._columns = {COLUMNS: sharding.schema.state} if sharding.schema else {}
        context = sharding.shards_context([(seed, number) for number in self.numbers])
        algorithm, count = algorithm_of(self._description), len(self.numbers)
        networks = algorithm.networks(
            self._description, context.seeds, context.user_objects, context.device
        )
        self._weights = [networks.member_weights(member) for member in range(count)]
        self._started = [
            views for member in range(count) for views in algorithm.start_weights(networks, member)
        ]
        policy = algorithm.ensemble_policy(networks, sharding.codecs, count)
        policy = masked(policy, sharding.codecs.observations)
        self._supervision = supervision = sharding.supervision([(seed, self.numbers[0])])
        self._gated, self._pooled = None, State()
        if supervision and config.gate.enabled:
            self._pooled = supervision.pooled_gate([], 0)
            policy = self._gated = supervision.gated(policy, [Gate(**self._pooled)])
        self._sharding, self._policy, self._evaluators = sharding, policy, []
        if sharding.targets:
            mentor = supervision.mentor if supervision else None
            self._evaluators = make_evaluators(config, [seed], sharding.targets.own, policy, mentor)

    def start_from(self, weights: State) -> None:
        """Give every shard the pretrained weights, as at step 0."""
        for views in self._started:
            copy_into(views, weights)

    def load(self, store: Snapshots, step: int) -> None:
        """Take the weights, and any answers, from the shards' snapshots at this step."""
        jobs = [store.load(snapshot_name(number, step))["job"] for number in self.numbers]
        for views, job in zip(self._weights, jobs, strict=True):
            copy_into(views, job["learner"]["weights"])
        if self._gated and self._supervision:
            supervisors = [job["target"]["supervisor"] for job in jobs]
            answers = [own["answers"] for own in supervisors]
            self._pooled = self._supervision.pooled_gate(answers, supervisors[0]["progress"][0])
            self._gated.gates[0].reset(**self._pooled)

    def evaluate(self, estimates: bool) -> Metrics:
        metrics = Metrics()
        for evaluator in self._evaluators:
            metrics.update(*evaluator())
        if estimates and self._sharding.estimator:
            metrics.update(estimated_metrics(self._sharding.estimator, self._policy))
        return metrics

    def model(self) -> State:
        shards = dict(zip(map(str, self.numbers), self._weights, strict=True))
        model = self._description | self._columns | {"shards": shards}
        if self._gated:
            model |= {"gate": as_tensors(self._pooled), "substitutes": self._gated.substitutes}
        return model


class ShardedJob:
    """Trains the shards of each seed's ensemble. `step` moves from one snapshot to the next.

    `stores` has each seed's snapshots. With a `part`, it trains only those of the shards, and
    leaves the rest to other processes.
    """

    def __init__(
        self,
        sharding: Sharding,
        ensembles: Sequence[ShardEnsemble],
        stores: Sequence[Snapshots],
        part: slice = slice(None),
    ) -> None:
        self.step, self._sharding = 0, sharding
        self._ensembles, self._stores = ensembles, stores
        self._shards = [
            Shard(ensemble.seed, number, store)
            for ensemble, store in zip(ensembles, stores, strict=True)
            for number in ensemble.numbers
        ][part]
        # Each trainer, by its shards and the snapshots that they have.
        self._trainers: dict[tuple[tuple[Shard, ...], tuple[int, ...]], ShardTrainer] = {}
        self._work: Iterator[None] | None = None

    def advance(self, limit: int) -> None:
        self._work = self._work or self._reach(limit)
        for _ in self._work:
            return
        self._work, self.step = None, limit

    def train_to(self, step: int) -> None:
        """Make every snapshot up to `step`, without a trainer's logs and checkpoints."""
        if self._sharding.config.has_start:
            seeds = (ensemble.seed for ensemble in self._ensembles)
            stores = dict(zip(seeds, self._stores, strict=True))
            complete(pretraining_phase(self._sharding, stores, ()))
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
        # A GPU's kernels follow the batch's shape, and a deletion trains a shard alone.
        one_by_one = devices.is_a_gpu(sharding.context.device) and sharding.config.repeats_itself
        groups = [(each,) for each in behind] if one_by_one else [tuple(behind)]
        earlier = tuple(stops(step, sharding.config.snapshot_every)[:-1])
        # The memory of any other trainer is free before a new one's is taken.
        ready = {own: self._trainers.pop((own, earlier), None) for own in groups}
        self._trainers.clear()
        for group in groups:
            trainer = ready.pop(group) or self._trainer_for(group, earlier)
            yield from trainer.train(step)
            for shard, snapshot in zip(group, trainer.snapshots(), strict=True):
                shard.store.save(snapshot_name(shard.number, step), snapshot)
            self._trainers[group, (*earlier, step)] = trainer

    def _trainer_for(self, shards: Sequence[Shard], saved: Sequence[int]) -> ShardTrainer:
        found = (start_of(self._sharding, each.store) for each in shards)
        return ShardTrainer(self._sharding, shards, saved, [] if saved else [*filter(None, found)])

    def _ensemble(self, member: int) -> ShardEnsemble:
        if self.step:
            self._ensembles[member].load(self._stores[member], self.step)
        elif start := start_of(self._sharding, self._stores[member]):
            self._ensembles[member].start_from(start)
        return self._ensembles[member]

    def _readings(self, member: int) -> list[Mapping[str, float]]:
        """Return each shard's metrics since the snapshot before this step's."""
        names = (snapshot_name(number, self.step) for number in self._ensembles[member].numbers)
        return [self._stores[member].load(name, tensors=False)["readings"] for name in names]

    def take_metrics(self) -> list[Metrics]:
        return [Metrics(_over_shards(self._readings(at))) for at in range(len(self._ensembles))]

    @functools.cached_property
    def _value_range(self) -> tuple[float, float] | None:
        log, config = self._sharding.log, self._sharding.config
        # With other kinds of transfer, the values are of a source's rewards too.
        is_bounded = config.transfer.mode in ("none", "rwt")
        return value_range(log, config.gamma) if log and is_bounded else None

    def _diverged(self, member: int) -> State:
        """Return what the model and the summary say of diverged values, which is mostly nothing."""
        if not (self.step and self._value_range):
            return {}
        values = [own["train/q_value"] for own in self._readings(member) if "train/q_value" in own]
        return {"diverged": found} if (found := divergence(values, *self._value_range)) else {}

    def evaluate(self) -> list[Metrics]:
        try:
            ensembles = map(self._ensemble, range(len(self._ensembles)))
            return [
                each.evaluate(is_estimate_due(self._sharding.config, self.step))
                for each in ensembles
            ]
        except RunError as error:
            raise RunError(f"at step {self.step}, {error}") from error

    def facts(self, member: int) -> State:
        logs = {"train": self._sharding.log, "test": self._sharding.held_out_rows}
        sizes = {
            key: {"steps": len(log), "users": len(log.users)} for key, log in logs.items() if log
        }
        if (diverged := self._diverged(member)) and self.step == self._sharding.config.steps:
            logger.warning("this agent is not to be trusted: %s", diverged["diverged"])
        return ({"data": sizes} if sizes else {}) | diverged

    def model(self, member: int) -> State:
        return self._ensemble(member).model() | {"step": self.step} | self._diverged(member)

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
