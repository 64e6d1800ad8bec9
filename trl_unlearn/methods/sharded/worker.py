"""One worker's part of a sharded run."""

from contextlib import ExitStack

from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.methods.lookup import training_context
from trl_unlearn.methods.sharded.building import job_factory, keep_inputs
from trl_unlearn.methods.sharded.job import Shard
from trl_unlearn.methods.sharded.partition import Sharding
from trl_unlearn.methods.sharded.shard_trainer import make_trainer
from trl_unlearn.store.opening import seed_folders
from trl_unlearn.store.snapshots import Snapshots, stops


def train_shards(run: StoredRun[ShardedConfig], part: int | None, parts: int) -> None:
    """It leaves snapshots, which `resume` then finds and skips. The sweep holds the run's lock.

    Without a `part`, it writes what all parts need: the run's inputs and any pretrained start.
    """

    config, folders = run.config, seed_folders(run.folder, run.config)
    stores, forgotten = [Snapshots(own.snapshots) for own in folders], run.folder.read_forgotten()
    with ExitStack() as cleanup:
        configs = config.for_each_seed()
        context = training_context(configs, run.user_objects, forgotten, cleanup, folders[0])
        sharding, seeds = Sharding(context), context.seeds
        if part is None:
            for own in folders:
                keep_inputs(sharding, own)
            firsts = [Shard(member, sharding.shards(seed)[0]) for member, seed in enumerate(seeds)]
            for _ in make_trainer(sharding, seeds, firsts, stores, []):
                pass
            return
        job = job_factory(sharding, seeds)(stores)
        job.keep_to(part, parts)
        for stop in stops(config.steps, config.snapshot_every):
            while job.step < stop:
                job.advance(stop)
