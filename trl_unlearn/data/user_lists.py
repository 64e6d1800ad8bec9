"""Reads a file of user ids."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import parse_user
from trl_unlearn.core.table_source import TableFormat, TableSource
from trl_unlearn.data.headers import LINES_ABOVE_HEADER, column_name
from trl_unlearn.data.opening import lines_of, opened_text
from trl_unlearn.data.table_files import TABLE_KINDS, files_to_read, hub_name, kind_of
from trl_unlearn.data.tables import SEPARATORS, read_table

COLUMN = "user_id"


def read_user_list(source: TableSource, column: str | None = None) -> set[str]:
    """Read the ids in a table's `column`, or else its `user_id`, or a list of one on each line."""
    names = list(dict.fromkeys([column_name(column or COLUMN), COLUMN]))
    files = files_to_read(source) if source.paths and not hub_name(source) else []
    if files and all(_is_plain_list(each.path, names) for each in files):
        users = {user for each in files for user in _listed(each.path, names)}
    else:
        # A single column needs no header.
        source = replace(source, format=TableFormat("", [COLUMN]))
        table = read_table(
            source, lambda found: not set(names).isdisjoint(found), " or ".join(names)
        )
        users = {
            row.read(next((name for name in names if name in row.cells), names[0]), parse_user)
            for row in table
            if not row.is_empty
        }
    if not users:
        raise UserError(f"{source} has no ids")
    return users


def _is_plain_list(path: Path, names: list[str]) -> bool:
    """Return whether each line is an id, commas and all. A .txt file may be a table instead."""
    if kind_of(path) != "txt" or not path.is_file():
        return kind_of(path) not in set(TABLE_KINDS) - {"txt"} and not path.is_dir()
    with opened_text(path) as file:
        top = [*itertools.islice(lines_of(path, file), LINES_ABOVE_HEADER + 1)]
    cells = (cell for line in top for cell in re.split(f"[{SEPARATORS['txt']}]", line))
    has_header = any(column_name(cell.strip().strip('"')) in names for cell in cells)
    first = next(filter(str.strip, top), "")
    return "\t" not in first.strip() and (column_name(first) in names or not has_header)


def _listed(path: Path, names: list[str]) -> Iterator[str]:
    with opened_text(path) as file:
        # Lists that were joined have a byte-order mark where each began.
        lines = filter(None, (line.lstrip("\ufeff").strip() for line in lines_of(path, file)))
        if column_name(first := next(lines, COLUMN)) not in names:
            yield first
        yield from lines
