"""Finds the header among the first rows of a CSV file or a sheet, or notices that it has none."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.table_source import TableFormat

LINES_ABOVE_HEADER = 20
# How many rows below a line are compared with it, to tell whether it is one of them.
ROWS_COMPARED = 200
GAPS = re.compile(r"[\s-]+")
NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[\d.,:/ T-]*([eE][-+]?\d+)?%?")
MISSING = {"", "?", "-", ".", "na", "n/a", "#n/a", "nan", "null", "none"}

HeaderTest = Callable[[Collection[str]], bool]


def column_name(name: object) -> str:
    """Normalise a column's name, so that `Response A`, `response-a` and `response_a` match."""
    return GAPS.sub("_", str(name).strip().casefold())


class Wanted(NamedTuple):
    """The columns that a reader needs, as a test and in words, and how the table was saved."""

    has_columns: HeaderTest
    text: str
    format: TableFormat

    def fits(self, names: Collection[object]) -> bool:
        return self.has_columns([*map(column_name, names)])

    def lacking(self, where: object, names: Collection[object], advice: str = "") -> UserError:
        found = ", ".join(str(name).strip()[:40] for name in list(names)[:40])
        more = f" and {len(names) - 40:,} more" * (len(names) > 40)
        return UserError(f"{where} needs the columns {self.text}; it has {found}{more}{advice}")


class Header(NamedTuple):
    """A table's `names`, and the `line` that has them, from 0. It is None if they were given."""

    names: Sequence[str]
    line: int | None
    has_text_above: bool = False


def find_header(where: object, top: Sequence[Sequence[str]], wanted: Wanted) -> Header:
    """Return the header among a table's first rows, or else the names that the user gave."""
    given, doubtful = wanted.format.column_names or (), 0
    for index, found in enumerate(top[: LINES_ABOVE_HEADER + 1]):
        if not any(found) or not wanted.fits(found) or _is_title(top, index, wanted):
            continue
        header = Header(found, index, any(cell.strip() for row in top[:index] for cell in row))
        if [*map(column_name, found)] == [*map(column_name, given)]:
            return header
        # One word, such as "text", in a row as wide as those above it is data, and not a header.
        if any(wanted.fits([name]) for name in found) and any(
            1 < len(found) <= sum(map(bool, above)) for above in top[:index]
        ):
            doubtful = doubtful or index + 1
        elif wanted.fits(_without_values(found, top[index + 1 :])):
            return header
    if given and not wanted.fits(given):
        raise wanted.lacking(f"{wanted.format.section}.column_names", given)
    widths = [len(row) * any(row) for row in top[: LINES_ABOVE_HEADER + 1]]
    first = widths.index(max(widths, key=lambda width: (widths.count(width) * bool(width), width)))
    row, key = top[first], f"{wanted.format.section}.column_names"
    if given and len(given) in (len(row), len(row) - (row[-1] == ""), *widths[:1]):
        return Header(given, None)
    if given and wanted.format.section:
        raise UserError(
            f"{where} has {len(row):,} columns, and {key} names {len(given):,}; nor has it a "
            f"header with {wanted.text}. `predict` and `eval` take other names with --column-names"
        )
    if given:
        raise wanted.lacking(where, row)
    if _without_values(row, top[first + 1 :]) != list(row):
        raise UserError(
            f"{where} seems to have no header, since line {first + 1} looks like the rows below "
            f"it. It needs the columns {wanted.text}: name all {len(row):,} in order, with "
            f"{key}=[a,b,...] (--column-names for `predict` and `eval`), or add a header"
        )
    advice = f"; if line {doubtful} is the header, remove what is above it" if doubtful else ""
    raise wanted.lacking(where, row, advice or f". If that is no header, set {key}")


def _is_title(top: Sequence[Sequence[str]], index: int, wanted: Wanted) -> bool:
    """Return whether a row is one cell beside blanks, above a header with several names."""
    if len(top[index]) == 1 or sum(bool(cell.strip()) for cell in top[index]) > 1:
        return False
    return any(
        sum(bool(cell.strip()) and not NUMERIC.fullmatch(cell.strip()) for cell in row) > 1
        for row in filter(wanted.fits, top[index + 1 : LINES_ABOVE_HEADER + 1])
    )


def _without_values(row: Sequence[str], below: Sequence[Sequence[str]]) -> list[str]:
    """Return a row with a placeholder for each cell that is a value of its column, and no name.

    A value is a number, or comes again in the column. A row with a word above numbers has none.
    """
    names = [cell.strip() for cell in row]
    rows = [[cell.strip("\ufeff ") for cell in each] for each in below if len(each) == len(row)]
    rows = [each for each in rows if each != names]  # Joined files repeat the header.
    # Names such as 0, 1, 2 or 2023, 2024 count up from one column to the next.
    whole = [int(name) if re.fullmatch("[0-9]{1,4}", name) else -2 for name in names]
    counting = {
        at + step for at in range(len(row) - 1) if whole[at] + 1 == whole[at + 1] for step in (0, 1)
    }
    kept = list(row)
    for at, name in enumerate(names):
        if name.casefold() in MISSING or at in counting:
            continue
        cells = [each[at] for each in rows if each[at].casefold() not in MISSING]
        if NUMERIC.fullmatch(name) or name in cells:
            kept[at] = f"\0{at}"
        elif cells and all(map(NUMERIC.fullmatch, cells)):
            return list(row)
    return kept
