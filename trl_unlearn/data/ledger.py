"""What a run without rows holds in their place, so that it can check a file of erased ones."""

from collections.abc import Collection, Iterable

import numpy as np

from trl_unlearn.core.spellings import likeness, usual_spellings
from trl_unlearn.core.table import Table, digests


def ledger_of(table: Table) -> Table:
    """A hash of each row and of its owner's id, and whether it has a target."""
    target = np.where(table.has_target, 0, np.nan)
    users = _entries(table.users) if table.is_named else table.users
    return Table({}, np.arange(len(table))[:, None], target, users, table.prints, table.is_named)


def _hashed(users: Iterable[str]) -> list[str]:
    return [f"{each:016x}" for each in digests(users).tolist()]


def _entries(users: Collection[str]) -> list[str]:
    """An id's hash, followed by that of its likeness where they differ."""
    pairs = zip(_hashed(users), _hashed(map(likeness, users)), strict=True)
    return [own if own == alike else own + alike for own, alike in pairs]


def is_hashed(stored: Table) -> bool:
    return stored.is_named and not stored.columns


def as_listed(stored: Table, users: Iterable[str]) -> dict[str, str]:
    """Map each way in which a table or a ledger may list these people to their id."""
    users = list(users)
    forms = (_hashed(users), _entries(users)) if is_hashed(stored) else (users,)
    return {entry: user for form in forms for entry, user in zip(form, users, strict=True)}


def ids_like(ledger: Table, users: Collection[str]) -> list[str | None]:
    """Return the id of each row that is theirs in any spelling, or None where it is unknown."""
    known = as_listed(ledger, {each for user in users for each in {user, *usual_spellings(user)}})
    alike = set(_hashed(map(likeness, users)))
    return [known.get(entry) for entry in ledger.users if entry in known or entry[-16:] in alike]
