"""One worker's part of a sharded run."""

from contextlib import ExitStack

from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.people import all_but
from trl_unlearn.methods.sharded.job import Shard
from trl_unlearn.methods.sharded.method import keep_inputs, sharded_job
from trl_unlearn.methods.sharded.partition import Sharding
from trl_unlearn.methods.sharded.shard_trainer import make_trainer
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.lineage import located
from trl_unlearn.store.opening import open_run, seed_folders
from trl_unlearn.store.snapshots import Snapshots, stops
from trl_unlearn.training.runner import machine_for


def train_shards(run: str, part: int | None, parts: int) -> None:
    """It leaves snapshots, which `resume` then finds and skips. The sweep holds the run's lock.

    Without a `part`, it writes what all parts need: the run's inputs and any pretrained start.
    """

    folder, settings = open_run(run)
    assert isinstance(settings, ShardedConfig)
    configs, folders = settings.for_each_seed(), seed_folders(folder, settings)
    config, seeds = located(configs[0], folders[0]), [each.seed for each in configs]
    stores = [Snapshots(own.snapshots) for own in folders]
    with ExitStack() as cleanup:
        user_filter = all_but(config.exclude_users, folder.read_forgotten())
        device = machine_for(config, cleanup)
        sharding = Sharding(config, UserObjects(), user_filter, device, cleanup, folders[0])
        if part is None:
            for own in folders:
                keep_inputs(sharding, own)
            firsts = [Shard(member, sharding.shards(seed)[0]) for member, seed in enumerate(seeds)]
            for _ in make_trainer(sharding, seeds, firsts, stores, []):
                pass
            return
        job = sharded_job(sharding, seeds)
        job.stores += stores
        job.keep_to(part, parts)
        for stop in stops(config.steps, config.snapshot_every):
            while job.step < stop:
                job.advance(stop)
