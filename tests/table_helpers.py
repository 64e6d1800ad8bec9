"""Writes and reads small tables, for the tests of where data lies and how it was saved."""

import io

import openpyxl

from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.tables import read_table


def as_workbook(edit=None, **sheets):
    """Return the bytes of an .xlsx with these sheets of rows, after `edit(book)`."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if edit:
        edit(book)
    book.save(stored := io.BytesIO())
    return stored.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def cells(given, *needed):
    """Return the cells of each row of a table that has the `needed` columns."""
    rows = read_table(TableSource.of(given), lambda names: set(needed) <= set(names), str(needed))
    return [row.cells for row in rows]


def column(given, name):
    return [row[name] for row in cells(given, name)]
