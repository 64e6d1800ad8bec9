"""Shards that train together in one DQN job, each from its own snapshots and people."""

from collections.abc import Generator, Iterator, Sequence

import torch

from trl_unlearn.agents.nn.features import Standardised
from trl_unlearn.agents.policy import training_policy
from trl_unlearn.configs.sharded import LoggedConfig
from trl_unlearn.core.format_1.snapshots import arithmetic_of
from trl_unlearn.core.people import Queue
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.data.replay import Replay, records_since, rejoin
from trl_unlearn.data.slices import Share, SlicedRows, mean_and_scale
from trl_unlearn.methods.off_policy.dqn import build_learner, train_frequency
from trl_unlearn.methods.off_policy.pretraining import start_from
from trl_unlearn.methods.rl.networks import build_network
from trl_unlearn.methods.sharded.arithmetic import arithmetic
from trl_unlearn.methods.sharded.job import Shard
from trl_unlearn.methods.sharded.partition import Sharding, shard_seed
from trl_unlearn.store.snapshots import PRETRAINED, Snapshots, snapshot_name
from trl_unlearn.training.best_model import ModelSelection
from trl_unlearn.training.online import OnlineJob
from trl_unlearn.training.streams import Stream, rows_of
from trl_unlearn.training.update_schedule import DataSources, GradientSteps


class DqnShardTrainer:
    """`shards` pair a run's seed with a shard's number. `bases` are weights to start from."""

    def __init__(
        self, sharding: Sharding, shards: Sequence[tuple[int, int]], bases: Sequence[State]
    ) -> None:
        config, builder, description = sharding.config, sharding.builder, sharding.description
        seeds = [shard_seed(*shard) for shard in shards]
        names = [f"shard {number} of seed {seed}" for seed, number in shards]
        network = build_network(description, seeds, sharding.user_objects).to(builder.device)
        start_from(network, bases)
        policy = training_policy(network, builder.codecs.observations)

        def shares(source: int | None) -> list[Share | None]:
            return [sharding.shares(seed, source).get(number) for seed, number in shards]

        target: Stream | SlicedRows
        if sharding.log is None:
            assert sharding.targets is not None
            queues = [Queue(sharding.roster_of(*shard), shard[0]) for shard in shards]
            supervision = sharding.supervision(shards)
            supervisor = supervision.over(policy).supervisor if supervision else None
            target = builder.target(sharding.targets, queues, seeds, names, policy, supervisor)
        else:
            holds_out = config.transfer.is_guarded
            target = builder.logged_rows(sharding.log, shares(None), seeds, "log", holds_out)
        samplers = [
            builder.sampler(
                each, seeds, names, policy, shares(each.number) if each.people else None
            )
            for each in sharding.sampled
        ]

        conservatism = config.conservatism if isinstance(config, LoggedConfig) else 0.0
        learner = build_learner(config, network, conservatism)
        data_sources = DataSources(names, rows_of(target), samplers, builder.guard(len(seeds)))
        self._job = OnlineJob(
            GradientSteps(learner, data_sources, train_frequency(config, builder.codecs)),
            target if isinstance(target, Stream) else None,
            ModelSelection(learner, description, keep_best=False),
        )
        self._sharding, self._features, self._target = sharding, network.features, target
        parts = self._job.parts
        self._replays = [name for name, part in parts.items() if isinstance(part, Replay)]
        self._logs = [part for part in parts.values() if isinstance(part, SlicedRows)]
        self._saved = 0
        self._here = arithmetic(config, builder.device)
        self._arithmetic: list[list[State | None]] = [[self._here] for _ in shards]

    def restore(self, member: int, store: Snapshots, number: int, steps: Sequence[int]) -> None:
        """Each snapshot has only the records that came since the one before."""
        config, capacity = self._sharding.config, self._sharding.builder.capacity
        self._job.step = self._saved = config.shard_steps(steps[-1])
        reach = self._saved - capacity if self._replays else self._saved - 1
        needed = [step for step in steps if config.shard_steps(step) > reach]
        loaded = [store.load(snapshot_name(number, step)) for step in needed]
        jobs, earlier = [each["job"] for each in loaded], arithmetic_of(loaded[-1])
        self._arithmetic[member] = earlier + [self._here] * (self._here not in earlier)
        replays = {name: rejoin([job[name] for job in jobs], capacity) for name in self._replays}
        self._job.load_member_state(member, jobs[-1] | replays)

    def train(self, step: int) -> Iterator[None]:
        config = self._sharding.config
        self._admit((step - 1) // config.snapshot_every)
        while self._job.step < config.shard_steps(step):
            self._job.advance(config.shard_steps(step))
            yield

    def _admit(self, round_: int) -> None:
        for rows in self._logs:
            rows.admit(round_)
        if isinstance(self._features, Standardised):
            assert self._sharding.log is not None
            assert isinstance(self._target, SlicedRows)
            for member, joined in enumerate(self._target.joined):
                mean, scale = mean_and_scale(self._sharding.log.steps["observation"], joined)
                found = {"mean": torch.from_numpy(mean), "scale": torch.from_numpy(scale)}
                copy_into(self._features.member_weights(member), found)

    def snapshots(self) -> list[State]:
        taken = []
        for member, metrics in enumerate(self._job.take_metrics()):
            job = self._job.member_state(member)
            job |= {name: records_since(job[name], self._saved) for name in self._replays}
            lane = job.get("target", {}).get("lanes", {}).get("0")
            begun = lane and lane["episode"] + ("actions" in lane)
            facts = {"episodes_begun": begun, "arithmetic": self._arithmetic[member]}
            taken.append({"readings": metrics.scalars, **facts, "job": job})
        self._saved = self._job.step
        return taken


def make_trainer(
    sharding: Sharding,
    seeds: Sequence[int],
    shards: Sequence[Shard],
    stores: Sequence[Snapshots],
    steps: Sequence[int],
) -> Generator[None, None, DqnShardTrainer]:
    bases = []
    if sharding.start and not steps:
        bases = [(yield from sharding.start.weights())] * len(shards)
    elif sharding.config.has_start and not steps:
        members = {shard.member for shard in shards}
        if lacking := [member for member in sorted(members) if PRETRAINED not in stores[member]]:
            trained = yield from _pretrain(sharding, [seeds[member] for member in lacking])
            for member, weights in zip(lacking, trained, strict=True):
                stores[member].save(PRETRAINED, weights)
        bases = [stores[shard.member].load(PRETRAINED) for shard in shards]

    trainer = DqnShardTrainer(
        sharding, [(seeds[member], number) for member, number in shards], bases
    )
    for place, (member, number) in enumerate(shards if steps else ()):
        trainer.restore(place, stores[member], number, steps)
    return trainer


def _pretrain(sharding: Sharding, run_seeds: Sequence[int]) -> Generator[None, None, list[State]]:
    seeds = [derive_seed(seed, "pretraining") for seed in run_seeds]
    names = [f"the pretraining of seed {seed}" for seed in run_seeds]
    return sharding.pretraining(
        sharding.sources[0], sharding.config.unlearning.pretrain, seeds, names
    )
