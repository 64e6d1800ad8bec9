"""The arguments of `forget`, and their parsing."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import parse_user
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.user_lists import read_user_list
from trl_unlearn.methods.base import Erasure
from trl_unlearn.methods.user_objects import UserObjects

MAX_REFERENCE = 200


@dataclass(frozen=True)
class DeletionRequest:
    """The arguments of `forget` that hold for every run which it reaches."""

    asked: frozenset[str] = frozenset()
    by_row: bool = False
    exact_spelling: bool = False
    erasure: Erasure = field(default_factory=Erasure)
    retrain: bool = False
    reference: str | None = None
    user_objects: UserObjects = field(default_factory=UserObjects)
    device: str | None = None
    progress: bool = False


def read_users(users: Any, users_file: Any, column: str | None) -> frozenset[str]:
    """Return the ids that were given, and those in the file. `column` is the run's user column."""
    users = users.tolist() if hasattr(users, "tolist") else users
    try:
        many = isinstance(users, Iterable) and not isinstance(users, str | bytes)
        asked = {parse_user(user) for user in (users if many else [users])}
    except ValueError as error:
        raise UserError(f"users: {error}") from error
    if users_file is not None:
        asked |= read_user_list(TableSource.of(users_file, "users_file").with_split(None), column)
    return frozenset(asked)


def read_reference(reference: object) -> str | None:
    if reference is None:
        return None
    if not 0 < len(text := str(reference).strip()) <= MAX_REFERENCE or not text.isprintable():
        raise UserError(f"reference should be one line of 1 to {MAX_REFERENCE} characters")
    return text
