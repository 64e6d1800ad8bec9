"""Formats text for a terminal or a spreadsheet, escaping whatever came from users."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any


def printable(text: str) -> str:
    """Escape newlines and control characters, so that a user's text cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def csv_text(columns: Mapping[str, Sequence[Any]]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))
    return text.getvalue()


def _cell(value: object) -> str:
    """Format a cell. Text that a spreadsheet would run as a formula gets an apostrophe."""
    if not isinstance(value, str):
        return json.dumps(value)
    return "'" * bool(re.match(r"[=@]|[-+](?![\d.]*$)", value)) + printable(value)


def table_lines(rows: Mapping[str, str]) -> list[str]:
    """Lay out names and values in two columns."""
    width = max(map(len, rows), default=0)
    return [f"{name:<{width}}  {value}" for name, value in rows.items()]
