"""Trains several shards in one batched pass, each from its own snapshots and people."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from trl_unlearn.agents.nn.features import Standardised
from trl_unlearn.core.format_1.snapshots import arithmetic_of
from trl_unlearn.core.interfaces import Phase
from trl_unlearn.core.people import Queue
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.data.saved_replay import records_since, rejoin
from trl_unlearn.data.slices import Shares, SlicedRows, mean_and_scale
from trl_unlearn.methods.off_policy.algorithms import arithmetic
from trl_unlearn.methods.off_policy.members import Members
from trl_unlearn.methods.off_policy.pretraining import Pretraining, PretrainingPhase
from trl_unlearn.methods.rl.users import episodes_begun
from trl_unlearn.methods.sharded.partition import Sharding
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.snapshots import PRETRAINED, Snapshots, snapshot_name
from trl_unlearn.training.experience import AnyReplay, OnlineExperience
from trl_unlearn.training.online import OnlineJob


class Shard(NamedTuple):
    """One shard of one of a run's seeds, with that seed's snapshots."""

    seed: int
    number: int
    store: Snapshots


class ShardTrainer:
    """Drives one online job, whose members are shards.

    They go on from their snapshots at the steps `saved` or, without any, from any `starts`.
    """

    def __init__(
        self,
        sharding: Sharding,
        shards: Sequence[Shard],
        saved: Sequence[int],
        starts: Sequence[State],
    ) -> None:
        config, description, log = sharding.config, sharding.description, sharding.log
        pairs = [(shard.seed, shard.number) for shard in shards]
        context = sharding.shards_context(pairs)
        names = [f"shard {number} of seed {seed}" for seed, number in pairs]
        planned, capacity = config.shard_steps(config.planned_steps), sharding.capacity
        members = Members(context, description, names, planned, capacity, starts, log is not None)

        def shares(source: int | None) -> Shares:
            return [sharding.shares(seed, source).get(number) for seed, number in pairs]

        builder = members.builder
        target: OnlineExperience | SlicedRows
        if log is None:
            assert sharding.targets is not None
            queues = [Queue(sharding.roster_of(seed, number), seed) for seed, number in pairs]
            supervision = sharding.supervision(pairs)
            supervisor = supervision.over(members.policy).supervisor if supervision else None
            target = builder.target(sharding.targets.training, queues, supervisor)
        else:
            target = builder.logged_target(log, shares(None))
        samplers = [
            builder.sampler(each, shares(each.number) if each.people else None)
            for each in sharding.sampled
        ]
        self._saved = config.shard_steps(saved[-1]) if saved else 0
        self._job = members.job(target, samplers, self._saved)
        self._sharding, self._features, self._target = sharding, members.networks.features, target
        parts = self._job.parts
        self._replays = [name for name, part in parts.items() if isinstance(part, AnyReplay)]
        self._logs = [part for part in parts.values() if isinstance(part, SlicedRows)]
        here = arithmetic(config, context.device)
        earlier = [self._restore(*each, saved) if saved else [] for each in enumerate(shards)]
        self._arithmetic = [own + [here] * (here not in own) for own in earlier]

    def _restore(self, member: int, shard: Shard, steps: Sequence[int]) -> list[State | None]:
        """Load a shard's state, and return each kind of arithmetic that it was trained with.

        A snapshot has only the records that came since the one before.
        """
        config, capacity = self._sharding.config, self._sharding.capacity
        reach = self._saved - capacity if self._replays else self._saved - 1
        needed = [step for step in steps if config.shard_steps(step) > reach]
        loaded = [shard.store.load(snapshot_name(shard.number, step)) for step in needed]
        jobs = [each["job"] for each in loaded]
        replays = {name: rejoin([job[name] for job in jobs], capacity) for name in self._replays}
        self._job.load_member_state(member, jobs[-1] | replays)
        return arithmetic_of(loaded[-1])

    def train(self, step: int) -> Iterator[None]:
        """Train up to the snapshot at `step`, and yield between short chunks."""
        config = self._sharding.config
        self._start_round((step - 1) // config.snapshot_every)
        while self._job.step < config.shard_steps(step):
            self._job.advance(config.shard_steps(step))
            yield

    def _start_round(self, round_: int) -> None:
        """Let the round's slices of each log join, and standardise by all that have."""
        for rows in self._logs:
            rows.start_round(round_)
        if isinstance(self._features, Standardised):
            assert self._sharding.log is not None
            assert isinstance(self._target, SlicedRows)
            for member, joined in enumerate(self._target.joined):
                size = self._sharding.codecs.observations.size
                seen = self._sharding.log.steps["observation"][:, :size]
                mean, scale = mean_and_scale(seen, joined)
                found = {"mean": torch.from_numpy(mean), "scale": torch.from_numpy(scale)}
                copy_into(self._features.member_weights(member), found)

    def snapshots(self) -> list[State]:
        """Return each shard's state, with its metrics and records since the last snapshot."""
        taken = []
        for member, metrics in enumerate(self._job.take_metrics()):
            job = self._job.member_state(member)
            job |= {name: records_since(job[name], self._saved) for name in self._replays}
            begun = sum(episodes_begun(job)) if "target" in job else None
            facts = {"episodes_begun": begun, "arithmetic": self._arithmetic[member]}
            taken.append({"readings": metrics.scalars, **facts, "job": job})
        self._saved = self._job.step
        return taken


def pretraining_phase(
    sharding: Sharding, stores: Mapping[int, Snapshots], folders: Sequence[RunFolder]
) -> Phase:
    """Return the phase that trains any missing start. `stores` has each seed's snapshots."""
    if sharding.start:
        return sharding.start.phase(folders)
    steps = sharding.config.unlearning.pretrain

    def build(seeds: Sequence[int]) -> tuple[Members, OnlineJob]:
        return Pretraining(sharding.context, sharding.codecs).learners(
            sharding.sources[0],
            steps,
            [derive_seed(seed, "pretraining") for seed in seeds],
            [f"the pretraining of seed {seed}" for seed in seeds],
        )

    def save(seed: int, start: State) -> None:
        stores[seed].save(PRETRAINED, start["weights"] | {"curves": start["curves"]})

    done = {seed: store for seed, store in stores.items() if PRETRAINED in store}
    stored = {seed: store.load(PRETRAINED, tensors=False) for seed, store in done.items()}
    return PretrainingPhase(steps, list(stores), stored, build, save)


def start_of(sharding: Sharding, store: Snapshots) -> State | None:
    """Return the pretrained weights that a seed's shards start from, if there are any yet."""
    if sharding.start:
        return sharding.start.weights
    if PRETRAINED not in store:
        return None
    return {name: each for name, each in store.load(PRETRAINED).items() if name != "curves"}
