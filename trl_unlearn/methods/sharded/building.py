"""Builds the job that a sharded or logged config describes."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.people import Queue
from trl_unlearn.data.stored import save_log
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.off_policy.method import LABELS
from trl_unlearn.methods.rl.online import try_out
from trl_unlearn.methods.rl.sources import OpenSource, keep_sources
from trl_unlearn.methods.sharded.ensemble import DqnEnsemble
from trl_unlearn.methods.sharded.job import ShardedJob
from trl_unlearn.methods.sharded.partition import Sharding
from trl_unlearn.methods.sharded.shard_trainer import make_trainer
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.snapshots import Snapshots
from trl_unlearn.training.runner import Setup
from trl_unlearn.training.trainer import Schedule

logger = logging.getLogger(__name__)

ON_THE_CPU = (
    "Training on the CPU, where `audit` can verify a deletion bit for bit. With device=cuda, "
    "deletions remove the person all the same, but cannot be verified that way."
)


def job_factory(sharding: Sharding, seeds: Sequence[int]) -> Callable[..., ShardedJob]:
    """Check that the job fits, and return what makes it from each seed's snapshots."""
    ensembles = [DqnEnsemble(sharding, seed) for seed in seeds]
    members = sum(len(each.numbers) for each in ensembles)
    builder, log = sharding.builder, sharding.log
    builder.require_memory(members, (log is None) + builder.lanes(sharding.sampled))
    facts = {"data": {"train": {"steps": len(log), "users": len(log.users)}}} if log else {}
    every = sharding.config.snapshot_every
    trainers = functools.partial(make_trainer, sharding, seeds)
    return functools.partial(ShardedJob, ensembles, trainers, every, facts)


def build_sharded(context: Context[ShardedConfig]) -> Setup:
    config, sharding = context.config, Sharding(context)
    setup = sharded_setup(sharding, context.seeds, f"sharded {LABELS[config.transfer.mode]}")
    if context.folder is None:
        _try_out(sharding, context.seeds[0])
    is_surprising = config.device == "auto" and torch.cuda.is_available()
    return setup._replace(notice=ON_THE_CPU if is_surprising else "")


def sharded_setup(
    sharding: Sharding, seeds: Sequence[int], label: str, kept: Sequence[Path] = ()
) -> Setup:
    """Return a job that trains only what its folders' snapshots, and those `kept`, lack."""
    make_job = job_factory(sharding, seeds)

    def start(folders: Sequence[RunFolder]) -> ShardedJob:
        for folder in folders:
            keep_inputs(sharding, folder)
        return make_job([Snapshots(folder.snapshots, kept) for folder in folders])

    has_bar = not sharding.config.mentor.is_a_person
    return Setup(start, sharded_schedule(sharding), label, has_bar=has_bar)


def keep_inputs(sharding: Sharding, folder: RunFolder) -> None:
    folder.make_private()
    if sharding.log and not folder.log.exists():
        save_log(folder.log, sharding.log)
    keep_sources(sharding.sources, folder)
    if sharding.start:
        sharding.start.keep_in(folder)


def sharded_schedule(sharding: Sharding) -> Schedule:
    """Curves have points at snapshots only, where a deletion can work them out again."""
    config, every = sharding.config, sharding.config.snapshot_every
    eval_every = math.ceil(config.eval.every / every) * every if sharding.targets else 0
    return Schedule(config.steps, every, eval_every, every, math.inf)


def _try_out(sharding: Sharding, seed: int) -> None:
    config, targets = sharding.config, sharding.targets
    if targets and sharding.log is None:
        targets.try_a_visit(Queue(sharding.roster, seed)(0))
    try_out(config, targets, sharding.sources, config.shard_steps(config.steps))
    for source in sharding.sampled:
        if source.people:
            _warn_of_uneven_shares(sharding, seed, source)


def _warn_of_uneven_shares(sharding: Sharding, seed: int, source: OpenSource) -> None:
    shards, dealt = set(sharding.shards(seed)), set(sharding.shares(seed, source.number))
    if lacking := shards - dealt:
        logger.warning(
            "%d of %d shards get no rows from %s, whose people are dealt among them",
            len(lacking),
            len(shards),
            source.key,
        )
    if unused := sum(sharding.shard_of(seed, user) not in shards for user in source.people):
        logger.warning(
            "%d of the people in %s are not learned from, since the target has no one in their "
            "shard: lower unlearning.shards",
            unused,
            source.key,
        )
