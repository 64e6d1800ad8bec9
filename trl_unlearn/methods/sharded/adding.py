"""Adds a batch of episodes to a logged run, whose shards then train on."""

from contextlib import ExitStack

from trl_unlearn.configs.sharded import LoggedConfig
from trl_unlearn.methods.base import Addition, Revised, StoredRun
from trl_unlearn.methods.rl.batches import listing, with_addition
from trl_unlearn.methods.sharded.unlearn import ShardedRevision
from trl_unlearn.store.run_configs import read_config


def add_batch(
    run: StoredRun[LoggedConfig], addition: Addition, cleanup: ExitStack
) -> tuple[LoggedConfig, list[Revised]]:
    """Return the longer config, and each seed's run so far with the batch in its log."""
    config = run.config
    start = config.round_at(config.steps) * config.snapshot_every
    total = start + (addition.steps or -(-config.planned_steps // 2))
    longer = read_config(run.folder, config.lengthening(total), listing(config, addition, start))
    assert isinstance(longer, LoggedConfig)

    revisions = list(map(ShardedRevision, run.contexts(cleanup, addition.device)))
    sharding = revisions[0].sharding
    assert sharding.kept_log is not None
    codecs = sharding.env_codecs if sharding.schema else sharding.codecs
    log = with_addition(longer, sharding.kept_log, addition, codecs, sharding.roster.user_filter)
    return longer, [each.grown(log, longer) for each in revisions]
