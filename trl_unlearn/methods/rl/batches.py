"""Joins a batch of episodes to a run's log, and forgets the name of one that is emptied."""

import hashlib
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from trl_unlearn.configs.from_log import FromLogConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import JOINS, NEVER_JOINS, Log
from trl_unlearn.core.people import UserFilter
from trl_unlearn.core.table import fingerprints
from trl_unlearn.data.named_log import NamedLog, as_texts
from trl_unlearn.data.placeholders import PlaceholderCheck
from trl_unlearn.methods.base import Addition
from trl_unlearn.methods.rl.dataset import read_batch, with_batch

logger = logging.getLogger(__name__)

COMPARED = "observation", "action", "reward", "next_observation"


def with_addition(
    longer: FromLogConfig,
    earlier: Log,
    addition: Addition,
    codecs: Codecs | None,
    user_filter: UserFilter,
) -> Log:
    """Return the run's log with the batch that the `longer` config lists last."""
    added = longer.data.added[-1]
    check = PlaceholderCheck("--lost-rewards={0} (lost_rewards={0})", user_filter, earlier)
    batch = read_batch(longer, added, earlier, codecs, check, user_filter, earlier.users)
    if not len(rest := batch.only(user_filter)):
        raise UserError(f"{added.path} has only rows of forgotten or excluded people")
    log = with_batch(earlier, rest, longer, added)
    if not addition.allow_repeats and "time" not in log.steps:  # With times, a repeat is a tie.
        _require_new(rest, earlier, str(added.path))
    if left_out := len(batch.users) - len(rest.users):
        logger.warning("people who are forgotten or excluded stay out: %d", left_out)
    return log


def listing(config: FromLogConfig, addition: Addition, step: int) -> dict[str, Any]:
    """Return the override that lists a batch which joins at `step`."""
    entry = {"path": addition.path, "step": step, "lost_rewards": addition.lost_rewards}
    return {"data.added": [*config.data.model_dump()["added"], entry]}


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


def without_emptied_batches(config: FromLogConfig, log: Log) -> FromLogConfig:
    """Drop the path of a later or test file with no rows in `log`, as it may be a person's name."""
    rounds = set(np.unique(log.steps.get(JOINS, [])).tolist())
    added = [
        each if config.round_at(each.step) in rounds else each.model_copy(update={"path": None})
        for each in config.data.added
    ]
    changes = {"added": added, **({} if NEVER_JOINS in rounds else {"test_path": None})}
    return config.model_copy(update={"data": config.data.model_copy(update=changes)})
