"""A ledger: the row hashes that a run keeps instead of its rows, to verify erased ones against."""

from collections.abc import Collection, Iterable

import numpy as np

from trl_unlearn.core.spellings import likeness, usual_spellings
from trl_unlearn.core.table import Table, digests


def ledger_of(table: Table) -> Table:
    """Reduce a table to a hash of each row and of its user's id, and whether it has a target."""
    target = np.where(table.has_target, 0, np.nan)
    users = _entries(table.users) if table.is_named else table.users
    return Table({}, np.arange(len(table))[:, None], target, users, table.prints, table.is_named)


def _hashed(users: Iterable[str]) -> list[str]:
    return [f"{each:016x}" for each in digests(users).tolist()]


def _entries(users: Collection[str]) -> list[str]:
    """Return each id's hash, followed by the hash of its normalised form where that differs."""
    pairs = zip(_hashed(users), _hashed(map(likeness, users)), strict=True)
    return [own if own == alike else own + alike for own, alike in pairs]


def is_hashed(stored: Table) -> bool:
    return stored.is_named and not stored.columns


def as_listed(stored: Table, users: Iterable[str]) -> dict[str, str]:
    """Map each form in which a table or a ledger may store these users to their id."""
    users = list(users)
    forms = (_hashed(users), _entries(users)) if is_hashed(stored) else (users,)
    return {entry: user for form in forms for entry, user in zip(form, users, strict=True)}


def ids_like(ledger: Table, users: Collection[str]) -> list[str | None]:
    """Return the id of each row under any spelling of `users`, or None if it is not guessable."""
    known = as_listed(ledger, {each for user in users for each in {user, *usual_spellings(user)}})
    alike = set(_hashed(map(likeness, users)))
    return [known.get(entry) for entry in ledger.users if entry in known or entry[-16:] in alike]
