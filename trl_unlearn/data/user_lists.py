"""Reads a file of user ids."""

from pathlib import Path

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import parse_user
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.opening import lines_of, opened
from trl_unlearn.data.tables import column_name, is_table, read_table

COLUMN = "user_id"


def read_user_list(source: TableSource, column: str | None = None) -> set[str]:
    """Read the ids in a table's `column`, or else its `user_id`. Any other file has one a line."""
    path = Path(source)
    names = list(dict.fromkeys([column_name(column or COLUMN), COLUMN]))
    if is_table(path):
        wanted = f"{' or '.join(names)} (a plain list, one id a line, goes in a .txt file)"
        table = read_table(source, lambda columns: any(name in columns for name in names), wanted)
        users = {
            row.read(next((name for name in names if name in row.cells), names[0]), parse_user)
            for row in table
            if not row.is_empty
        }
    else:
        with opened(path) as file:
            # Lists that were joined have a byte-order mark where each began.
            lines = filter(None, (line.lstrip("\ufeff").strip() for line in lines_of(path, file)))
            first = next(lines, COLUMN)
            users = set(lines) if column_name(first) in names else {first, *lines}
    if not users:
        raise UserError(f"{path} has no ids")
    return users
