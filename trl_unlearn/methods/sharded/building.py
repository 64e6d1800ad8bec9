"""Builds the job that a sharded or logged config describes."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.interfaces import Phase
from trl_unlearn.core.people import Queue
from trl_unlearn.core.personal import CROWD
from trl_unlearn.estimation.estimator import require_estimable
from trl_unlearn.methods.base import Context, StoredRun
from trl_unlearn.methods.lookup import training_context
from trl_unlearn.methods.off_policy.algorithms import label_of
from trl_unlearn.methods.off_policy.members import warn_if_too_short
from trl_unlearn.methods.rl.experience import (
    check_logged_actions,
    require_replay_memory,
    source_copies,
)
from trl_unlearn.methods.rl.online import try_out, try_under_mentor
from trl_unlearn.methods.rl.sources import OpenSource, keep_log, save_sources
from trl_unlearn.methods.sharded.job import ShardedJob, ShardEnsemble
from trl_unlearn.methods.sharded.partition import Sharding, shard_of
from trl_unlearn.methods.sharded.shard_trainer import pretraining_phase
from trl_unlearn.store.opening import seed_folders
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.snapshots import Snapshots
from trl_unlearn.training.phase import PhaseTrainer, Preparation
from trl_unlearn.training.runner import Setup
from trl_unlearn.training.trainer import Schedule

logger = logging.getLogger(__name__)

UNMEASURED = (
    "nothing measures this agent as it trains: set data.test_share=0.2 to estimate its return on "
    "held-out people, or run `eval --data` on other people's episodes afterwards"
)
ON_THE_CPU = (
    "Training on the CPU, where all shards take one batch and `audit` can still verify a deletion "
    "bit for bit. For that, device=cuda trains them one by one, which pays for images."
)


def build_ensembles(sharding: Sharding, seeds: Sequence[int]) -> list[ShardEnsemble]:
    """Build each seed's ensemble, and check that all their shards' replay fits in memory."""
    config, ensembles = sharding.config, [ShardEnsemble(sharding, seed) for seed in seeds]
    copies = (sharding.log is None) + source_copies(config, sharding.sampled)
    records = sum(len(each.numbers) for each in ensembles) * copies * sharding.capacity
    key = f"{config.algorithm}.buffer_size"
    require_replay_memory(records, sharding.codecs, sharding.context.device, key)
    return ensembles


def build_sharded(context: Context[ShardedConfig]) -> Setup:
    config, sharding = context.config, Sharding.open(context)
    setup = sharded_setup(sharding, context.seeds, f"sharded {label_of(config)}")
    if context.folder is None:
        _try_out(sharding, context.seeds[0])
    is_surprising = config.device == "auto" and torch.cuda.is_available()
    return setup._replace(notice=ON_THE_CPU if is_surprising else "")


def sharded_setup(
    sharding: Sharding, seeds: Sequence[int], label: str, kept: Sequence[Path] = ()
) -> Setup:
    """Return a job that trains only what its folders' snapshots, and those `kept`, lack."""
    config, ensembles = sharding.config, build_ensembles(sharding, seeds)

    def start(folders: Sequence[RunFolder]) -> ShardedJob:
        _save_inputs(sharding, folders)
        stores = [Snapshots(folder.snapshots, kept) for folder in folders]
        return ShardedJob(sharding, ensembles, stores)

    def pretraining(folders: Sequence[RunFolder]) -> Phase:
        stores = (Snapshots(folder.snapshots, kept) for folder in folders)
        return pretraining_phase(sharding, dict(zip(seeds, stores, strict=True)), folders)

    # The job reads each start from where the phase has saved it.
    preparation = Preparation(pretraining, lambda _job: None) if config.has_start else None
    has_bar = not config.mentor.is_a_person
    return Setup(start, _schedule(sharding), label, has_bar=has_bar, preparation=preparation)


def _schedule(sharding: Sharding) -> Schedule:
    """Log, evaluate and save at snapshots only, where a deletion can work it all out again."""
    config, every = sharding.config, sharding.config.snapshot_every
    is_measured = sharding.targets or config.value_of("holds_out")
    eval_every = config.eval_every if is_measured else 0
    return Schedule(config.steps, every, eval_every, every, math.inf)


def train_shards(run: StoredRun[ShardedConfig], part: int | None, parts: int) -> None:
    """Train one worker's part of the shards. `resume` then finds their snapshots and skips them.

    Without a `part`, write what all parts need: the run's inputs and any pretrained start. The
    sweep holds the run's lock.
    """
    configs, folders = run.config.for_each_seed(), seed_folders(run.folder, run.config)
    stores, forgotten = [Snapshots(own.snapshots) for own in folders], run.folder.read_forgotten()
    with ExitStack() as cleanup:
        context = training_context(configs, run.user_objects, forgotten, cleanup, folders[0])
        sharding, seeds = Sharding.open(context), context.seeds
        if part is None:
            _save_inputs(sharding, folders)
            if sharding.config.has_start:
                phase = pretraining_phase(sharding, dict(zip(seeds, stores, strict=True)), folders)
                for _ in PhaseTrainer(phase, folders[0], _schedule(sharding)).chunks():
                    pass
        else:
            ensembles, own = build_ensembles(sharding, seeds), slice(part, None, parts)
            ShardedJob(sharding, ensembles, stores, part=own).train_to(run.config.steps)


def _save_inputs(sharding: Sharding, folders: Sequence[RunFolder]) -> None:
    for folder in folders:
        folder.make_private()
        if sharding.kept_log:
            keep_log(sharding.kept_log, folder, folder.log)
        save_sources(sharding.kept_sources, folder)
        if sharding.start:
            sharding.start.save(folder)


def _try_out(sharding: Sharding, seed: int) -> None:
    config, target = sharding.config, sharding.targets.own if sharding.targets else None
    if target and sharding.log is None:
        target.try_a_visit(Queue(sharding.roster, seed)(0))
    try_out(config, target, sharding.sources)
    check_logged_actions(sharding.sources, sharding.codecs)
    if target:
        try_under_mentor(sharding.context, target)
    warn_if_too_short(config, sharding.schedule, config.shard_steps(config.steps))
    if config.value_of("holds_out"):
        require_estimable(sharding.codecs, sharding.held_out)
        if not sharding.held_out or len(sharding.held_out.users) < CROWD:
            logger.warning("under %d people are held out, so no return is estimated", CROWD)
    elif not target:
        logger.warning(UNMEASURED)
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
    if unused := sum(shard_of(sharding.config, seed, user) not in shards for user in source.people):
        logger.warning(
            "%d of the people in %s are not learned from, since the target has no one in their "
            "shard: lower unlearning.shards",
            unused,
            source.key,
        )
