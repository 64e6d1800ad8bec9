"""Infers whether a format 1 copy of the data has real user ids, which it did not record.

A file without ids had its rows or episodes numbered instead. The functions here return True if the
ids are real, and None if they could be either.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import JOINS, Log
from trl_unlearn.core.people import is_place_number
from trl_unlearn.core.preferences import Preferences

Data = TypeVar("Data", Log, Preferences)

NUMBER = re.compile(r"-?\d+([.,]0+)?")


def votes_are_named(users: Sequence[str]) -> bool | None:
    """Judge the ids of votes: they are real unless they rise like row numbers."""
    if not all(map(is_place_number, users)):
        return True
    return any(int(a) >= int(b) for a, b in itertools.pairwise(users)) or None


def log_is_named(log: Log) -> bool | None:
    """Judge the ids of a log. Even numbers that recur may come from its `episode` column."""
    if not log.users:
        return False
    first = first_batch(log).users
    return not (first and all(map(NUMBER.fullmatch, first))) or None


def first_batch(log: Log) -> Log:
    """Return the rows of `data.path`. Added batches always had real ids."""
    return log.take(log.steps[JOINS] == 0) if JOINS in log.steps else log


def notes_of(counts: dict[str, int]) -> dict[str, list[str]]:
    """Upgrade the counts of ties and the like to lists of owners, each unknown."""
    return {name: [""] * count for name, count in counts.items()}


def settled_by_file(
    stored: Data, user_column: str | None, read: Callable[[str | None], Data]
) -> Data:
    """Set `is_named` from the original file, which `read` reads by user column or by row number."""
    for column in (user_column, None):
        with suppress(UserError):
            if _agree(stored, filed := read(column)):
                return replace(stored, is_named=filed.is_named)
    return stored


def _agree(stored: Log | Preferences, filed: Log | Preferences) -> bool:
    """Return whether the ids that both share have the same records. Other ids are ignored."""
    stored = first_batch(stored) if isinstance(stored, Log) else stored
    shared = set(stored.users).intersection(filed.users).__contains__
    ours, theirs = (_records(each.only(shared)) for each in (stored, filed))
    return any(map(shared, stored.users)) and all(map(np.array_equal, ours, theirs))


def _records(data: Log | Preferences) -> list[Any]:
    if isinstance(data, Log):
        return [data.users, data.steps["user"], data.steps["reward"], data.steps["terminated"]]
    items = list(map(ascii, data.items)) if isinstance(data.items, list) else data.items
    return [data.users, data.chosen, items]
