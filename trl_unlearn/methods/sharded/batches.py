"""Adds a batch of episodes to a logged run, and forgets the name of one that is emptied."""

import hashlib
import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from trl_unlearn.configs.sharded import LoggedConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import JOINS, NEVER_JOINS, Log
from trl_unlearn.core.table import fingerprints
from trl_unlearn.data.named_log import NamedLog, as_texts
from trl_unlearn.data.placeholders import PlaceholderCheck
from trl_unlearn.methods.base import Addition, Revised, StoredRun
from trl_unlearn.methods.sharded.dataset import read_batch, with_batch
from trl_unlearn.methods.sharded.unlearn import ShardedRevision
from trl_unlearn.store.run_configs import read_config

logger = logging.getLogger(__name__)

COMPARED = "observation", "action", "reward", "next_observation"


def add_batch(
    run: StoredRun[LoggedConfig], addition: Addition, cleanup: ExitStack
) -> tuple[LoggedConfig, list[Revised]]:
    """Return the longer config, and each seed's run so far with the batch in its log."""
    config = run.config
    start = config.round_at(config.steps) * config.snapshot_every
    entry = {"path": addition.path, "step": start, "lost_rewards": addition.lost_rewards}
    batches = [*config.data.model_dump()["added"], entry]
    total = start + (addition.steps or -(-config.planned_steps // 2))
    longer = read_config(run.folder, config.lengthening(total), {"data.added": batches})
    assert isinstance(longer, LoggedConfig)

    revisions = list(map(ShardedRevision, run.contexts(cleanup, addition.device)))
    sharding, added = revisions[0].sharding, longer.data.added[-1]
    earlier = sharding.kept_log
    assert earlier is not None
    user_filter = sharding.roster.user_filter
    check = PlaceholderCheck("--lost-rewards={0} (lost_rewards={0})", user_filter, earlier)
    codecs = sharding.env_codecs if sharding.schema else sharding.codecs
    batch = read_batch(longer, added, earlier, codecs, check, user_filter, earlier.users)
    if not len(rest := batch.only(user_filter)):
        raise UserError(f"{added.path} has only rows of forgotten or excluded people")
    log = with_batch(earlier, rest, longer, added)
    if not addition.allow_repeats and "time" not in log.steps:  # With times, a repeat is a tie.
        _require_new(rest, earlier, str(added.path))
    if left_out := len(batch.users) - len(rest.users):
        logger.warning("people who are forgotten or excluded stay out: %d", left_out)
    return longer, [each.grown(log, longer) for each in revisions]


def _require_new(batch: Log, log: Log, path: str) -> None:
    """Refuse a batch that repeats earlier episodes, which would count twice for good."""
    known, episodes = set(_episodes(log)), list(_episodes(batch))
    if repeats := sum(each in known for each in episodes):
        raise UserError(
            f"the run already has {repeats:,} of the {len(episodes):,} episodes in {path}: take "
            "them out or, if those people really did the same again, give --allow-repeats"
        )


def _episodes(log: Log) -> Iterator[tuple[str, bytes]]:
    """Yield each episode's owner, and a digest of its steps."""
    if isinstance(log, NamedLog):
        is_first = ~np.roll(log.continues(), 1)
        cells = [*log.cells().values(), *log.steps["action"].reshape(len(log), -1).T]
        cells.append(log.steps["reward"])
        columns = [fingerprints([*map(as_texts, cells)])]
    else:
        is_first = np.diff(log.steps["episode"], prepend=-1) != 0
        columns = [log.steps[name] for name in COMPARED]
    for start, end in itertools.pairwise([*np.flatnonzero(is_first).tolist(), len(log)]):
        held = (column[start:end].tobytes() for column in columns)
        yield log.users[log.steps["user"][start]], hashlib.blake2b(b"".join(held)).digest()


def without_emptied_batches(config: LoggedConfig, log: Log) -> LoggedConfig:
    """Drop the path of a later or test file with no rows in `log`, as it may be a person's name."""
    rounds = set(np.unique(log.steps.get(JOINS, [])).tolist())
    added = [
        each if config.round_at(each.step) in rounds else each.model_copy(update={"path": None})
        for each in config.data.added
    ]
    changes = {"added": added, **({} if NEVER_JOINS in rounds else {"test_path": None})}
    return config.model_copy(update={"data": config.data.model_copy(update=changes)})
