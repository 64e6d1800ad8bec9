"""Reads a file that names people."""

from pathlib import Path

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import parse_user
from trl_unlearn.data.opening import lines_of, opened
from trl_unlearn.data.tables import column_name, is_table, read_table

COLUMN = "user_id"


def read_user_list(path: Path) -> set[str]:
    """A table with a `user_id` column, or a file with any other ending and an id on each line."""
    if is_table(path):
        wanted = f"{COLUMN} (a plain list, one id a line, goes in a .txt file)"
        rows = read_table(path, lambda columns: COLUMN in columns, wanted)
        users = {row.read(COLUMN, parse_user) for row in rows if not row.is_empty}
    else:
        with opened(path) as file:
            # Lists that were joined have a byte-order mark where each began.
            lines = filter(None, (line.lstrip("\ufeff").strip() for line in lines_of(path, file)))
            first = next(lines, COLUMN)
            users = set(lines) if column_name(first) == COLUMN else {first, *lines}
    if not users:
        raise UserError(f"{path} has no ids")
    return users
