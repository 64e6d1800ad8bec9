"""`add`."""

import hashlib
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from trl_unlearn.api.training import resume
from trl_unlearn.configs.sharded import LoggedConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import all_but
from trl_unlearn.core.report import Callback
from trl_unlearn.methods.base import Revised
from trl_unlearn.methods.sharded.dataset import read_batch, with_batch
from trl_unlearn.methods.sharded.unlearn import ShardedRevision
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.mentions import unnamed
from trl_unlearn.store.opening import seed_folders
from trl_unlearn.store.run_configs import read_config
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.unlearning.by_method import open_revision
from trl_unlearn.unlearning.rewriting import locked_run, rewriting, write_revised

logger = logging.getLogger(__name__)

COMPARED = "observation", "action", "reward", "next_observation"


def add(
    run: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    steps: int | None = None,
    allow_repeats: bool = False,
    device: str | None = None,
    env: Any = None,
    source: Any = None,
    network: Any = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Path:
    """Give a finished `logged` run more episodes, train it `steps` further, and return its folder.

    That is half its first length by default. Once the episodes are in, `resume` continues it.
    An episode that the run already has, from the same person, needs `allow_repeats`.
    """
    user_objects = UserObjects(env, source, network)
    if steps is not None and (type(steps) is not int or steps < 1):
        raise UserError(f"steps should be a whole number, 1 or more; got {steps!r}")
    with locked_run(run, "add") as (folder, config, cleanup):
        if not isinstance(config, LoggedConfig):
            raise UserError(
                f"{folder.path} is a {config.method} run, and only a logged one, such as "
                "exact_dqn_logged, takes more episodes"
            )
        if not folder.read_summary().get("finished"):
            raise UserError(f"{folder.path} has not finished training: `resume` it first")
        user_objects.require_named_in(config)
        longer = _with_a_batch(folder, config, os.fspath(file), steps)
        revised = _revised(folder, config, longer, allow_repeats, user_objects, device, cleanup)
        kept = {path for each in revised for path in each.kept}
        forgotten = folder.read_forgotten()
        with rewriting(folder, unnamed(longer, forgotten), forgotten, kept) as staged:
            write_revised(staged, revised, device, progress)
    passed = {"env": env, "source": source, "network": network}
    return resume(folder.path, device=device, callback=callback, progress=progress, **passed)


def _with_a_batch(
    folder: RunFolder, config: LoggedConfig, path: str, steps: int | None
) -> LoggedConfig:
    start = config.round_at(config.steps) * config.snapshot_every
    added = [*(each.model_dump() for each in config.data.added), {"path": path, "step": start}]
    total = start + (steps or -(-config.planned_steps // 2))
    longer = read_config(folder, config.lengthening(total), {"data.added": added})
    assert isinstance(longer, LoggedConfig)
    return longer


def _revised(
    folder: RunFolder,
    config: LoggedConfig,
    longer: LoggedConfig,
    allow_repeats: bool,
    user_objects: UserObjects,
    device: str | None,
    cleanup: ExitStack,
) -> Sequence[Revised]:
    """Each seed's run so far, with the batch in its log."""
    forgotten, revised, log = folder.read_forgotten(), [], None
    for each, own in zip(config.for_each_seed(), seed_folders(folder, config), strict=True):
        revision = open_revision(each, own, user_objects, forgotten, device, cleanup)
        assert isinstance(revision, ShardedRevision)
        sharding = revision.sharding
        if log is None:
            assert sharding.log is not None
            added, user_filter = longer.data.added[-1], all_but(config.exclude_users, forgotten)
            batch = read_batch(longer, added, sharding.codecs, user_filter, sharding.log.users)
            if not len(rest := batch.only(user_filter)):
                raise UserError(f"{added.path} has only rows of forgotten or excluded people")
            if not allow_repeats:
                _require_new(rest, sharding.log, str(added.path))
            if left_out := len(batch.users) - len(rest.users):
                logger.warning("people who are forgotten or excluded stay out: %d", left_out)
            log = with_batch(sharding.log, rest, longer, added)
        revised.append(revision.grown(log, longer))
    return revised


def _require_new(batch: Log, log: Log, path: str) -> None:
    """An export that also has the earlier episodes would count them twice, for good."""
    known, episodes = set(_episodes(log)), list(_episodes(batch))
    if repeats := sum(each in known for each in episodes):
        raise UserError(
            f"the run already has {repeats:,} of the {len(episodes):,} episodes in {path}: take "
            "them out or, if those people really did the same again, give --allow-repeats"
        )


def _episodes(log: Log) -> Iterator[tuple[str, bytes]]:
    """Each one's owner, and a digest of its steps."""
    starts = np.flatnonzero(np.diff(log.steps["episode"], prepend=-1)).tolist()
    for start, end in itertools.pairwise([*starts, len(log)]):
        held = (log.steps[name][start:end].tobytes() for name in COMPARED)
        yield log.users[log.steps["user"][start]], hashlib.blake2b(b"".join(held)).digest()
