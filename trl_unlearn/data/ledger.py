"""What a run without rows holds in their place, so that it can check a file of erased ones."""

from collections.abc import Iterable

import numpy as np

from trl_unlearn.core.table import Table, digests


def ledger_of(table: Table) -> Table:
    """A hash of each row and of its owner's id, and whether it has a target."""
    target = np.where(table.has_target, 0, np.nan)
    users = _hashed(table.users) if table.is_named else table.users
    return Table({}, np.arange(len(table))[:, None], target, users, table.prints, table.is_named)


def _hashed(users: Iterable[str]) -> list[str]:
    return [f"{each:016x}" for each in digests(users).tolist()]


def as_listed(stored: Table, users: Iterable[str]) -> dict[str, str]:
    """The people, by what a table or a ledger lists them as."""
    users = list(users)
    is_hashed = stored.is_named and not stored.columns
    return dict(zip(_hashed(users) if is_hashed else users, users, strict=True))
