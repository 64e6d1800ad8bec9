"""Works out whose each row of a log is, and keeps out those who are excluded."""

import logging
from collections.abc import Collection, Iterator

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import UserFilter, parse_user
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.id_columns import no_such_column, with_no_hidden_ids
from trl_unlearn.data.ids import check_ids, require_none_passed_over
from trl_unlearn.data.tables import Row

logger = logging.getLogger(__name__)


class LogOwners:
    """The `users` of one file who pass the filter, in the order in which they are met.

    Without the user column, each episode counts as a user, named by the file or numbered from 0.
    Outside the `section` data the rows are then no one's, since the numbers would clash with the
    target's. With `is_quiet`, that gets no warning.
    """

    def __init__(
        self,
        path: TableSource,
        first: Row,
        section: str,
        user_column: str | None,
        user_filter: UserFilter,
        is_quiet: bool = False,
    ) -> None:
        self._path, self._first, self._column = path, first, user_column
        self._key, self._filter, self._is_quiet = f"{section}.user_column", user_filter, is_quiet
        self.has_users = user_column in first.cells
        self.has_no_owner = section != "data" and not self.has_users
        self.users: list[str] = []
        self._places: dict[str, int | None] = {}
        self._ended = 0

    def checked(self, rows: Iterator[Row], needs_users: bool, seeks: bool = True) -> Iterator[Row]:
        """Refuse a file that lacks the ids that it needs, or seems to have them elsewhere."""
        if needs_users and not self.has_users:
            raise no_such_column(self._path, self._column, self._key, self._first.cells)
        return with_no_hidden_ids(self._path, rows, self._column, self._key if seeks else None)

    def place(self, row: Row, episode: str, ends: bool) -> int | None:
        """Return the index of the row's user, or None if they are kept out."""
        if self.has_users:
            user = row.read(str(self._column), parse_user)
        else:
            user = episode or str(self._ended)
        self._ended += ends
        if user not in self._places:
            is_in = self.has_no_owner or self._filter(user)
            self._places[user] = len(self.users) if is_in else None
            self.users += [user] * is_in
        return self._places[user]

    def finish(self, others: Collection[str]) -> None:
        """Check the ids that were met. If there are none, `others` are columns that may be ids."""
        if not self.users:
            raise UserError(f"{self._path} has no rows but those of excluded people")
        if not self.has_no_owner:
            check_ids(self._path, self._places)
            require_none_passed_over(self._path, self._places, self._filter)
        if self.has_users or self._column is None or self._is_quiet:
            return
        outcome = (
            "its rows are no one's, and cannot be excluded or forgotten"
            if self.has_no_owner
            else "each episode is a person, whom `forget --by-row` takes by its number"
        )
        advice = f"; if one of {[*others]!r:.200} says who, set {self._key}" if others else ""
        logger.warning("%s has no column %r, so %s%s", self._path, self._column, outcome, advice)
