"""Reads the columns that logs and demonstrations share: `obs_0`, `obs_1`, ... and `action`."""

import itertools
import re
from array import array
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from trl_unlearn.core.codecs import MAX_ACTIONS, Codecs, ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.masks import MASK
from trl_unlearn.core.table_source import TableFormat, TableSource
from trl_unlearn.data.decimal_marks import DecimalMarks
from trl_unlearn.data.minari_sets import is_minari, minari_rows
from trl_unlearn.data.numbers import LARGEST_FEATURE, as_number
from trl_unlearn.data.tables import Row, filled_rows, read_table

FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "1,0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "0,0"), False),
}
# Any 64-bit integer, such as a time in nanoseconds, may be part of a float64 observation.
LARGEST_IN_FLOAT64 = 2e19


class Numbers:
    """Parses rows of numeric cells into a table, and keeps track of the file's decimal mark.

    The table is float64 if the rows of `codec` are. So it is without a codec, whatever the file
    holds: a dtype that followed the values could change when one person is deleted.
    """

    def __init__(
        self, columns: list[str], codec: ObservationCodec | None, keys: TableFormat
    ) -> None:
        is_wide = codec is None or codec.dtype == np.float64
        self._columns, self._marks = columns, DecimalMarks(columns, keys)
        self._nonzero = np.zeros(len(columns), np.int64)
        self._values = array("d" if is_wide else "f")
        largest = LARGEST_IN_FLOAT64 if is_wide else LARGEST_FEATURE
        self._parsers = [
            partial(_parse_number, largest if "obs_" in name else LARGEST_FEATURE)
            for name in columns
        ]

    def add(self, row: Row) -> list[float]:
        """Append the row's numbers to the table, and return them."""
        self._values.extend(values := self._read(row))
        return values

    def table(self) -> Array:
        """Return all the rows, `[rows, columns]`, unless the decimal mark is still in doubt."""
        table = self.take()
        self._marks.require_no_doubt(dict(zip(self._columns, self._nonzero.tolist(), strict=True)))
        return table

    def take(self) -> Array:
        """Return the rows that were added since the last call, and keep none."""
        values, self._values = self._values, array(self._values.typecode)
        table = np.asarray(values).reshape(-1, len(self._columns))
        self._nonzero += np.count_nonzero(table, axis=0)
        return table

    def _read(self, row: Row) -> list[float]:
        columns = self._columns
        cells: list[Any] = [*map(row.cells.get, columns)]
        try:
            text = "".join(cells)
        except TypeError:
            text = "".join([cell for cell in cells if type(cell) is str])
        if ("." in text or "," in text) and (noted := self._marks.noted(row, text)) is not row:
            row, cells = noted, [*map(noted.cells.get, columns)]
        with suppress(OverflowError, TypeError, ValueError):
            values = [*map(float, cells)]
            if sum(map(abs, values)) <= LARGEST_FEATURE and "_" not in text:
                return values
        return list(map(row.read, columns, self._parsers))


def _parse_number(largest: float, cell: Any) -> float:
    if (value := as_number(cell)) is None:
        raise ValueError(f"it should be a number, with no unit or thousands mark, not {cell!r:.40}")
    if not abs(value) <= largest:
        raise ValueError(f"it should be a number within ±{largest:g}, not {cell!r:.40}")
    return value


def is_blank(cell: Any) -> bool:
    """Return whether a cell is empty, or NaN as a data frame writes an empty one."""
    return cell is None or str(cell).strip().casefold() in ("", "na", "nan", "null")


def parse_flag(cell: Any) -> bool:
    if (flag := FLAGS.get(str(cell).strip().lower())) is None:
        raise ValueError(f"it should be true or false, not {cell!r:.40}")
    return flag


def numbered(path: TableSource, row: Row, prefix: str) -> list[str]:
    found = {name for name in row.cells if re.fullmatch(rf"{prefix}_\d+", name)}
    columns = [f"{prefix}_{number}" for number in range(len(found))]
    if missing := [name for name in columns if name not in found]:
        raise UserError(f"{path} has {len(found)} {prefix} columns, but no {missing[0]}")
    return columns


def open_rows(
    path: TableSource,
    known: Collection[str],
    wanted: str,
    codecs: Codecs | None,
    is_answered: bool = False,
    table: Iterator[Row] | None = None,
) -> tuple[Row, Iterator[Row]]:
    """Return the first row, and an iterator over all. Minari spaces must match `codecs`.

    A header has two of the `known` names, or the first of them. `wanted` says what it lacks if not.
    `table` has the rows, if they are already being read.
    """
    likeliest, names = next(iter(known)), set(known)

    def is_header(columns: Collection[str]) -> bool:
        is_wide = len(columns) > 1 or len(names) == 1
        return len(names.intersection(columns)) > 1 or (likeliest in columns and is_wide)

    if table is None and is_minari(path):
        table = minari_rows(path, codecs)
    rows = filled_rows(path, table or read_table(path, is_header, wanted), is_answered)
    if (first := next(rows, None)) is None:
        raise UserError(f"{path} has no rows")
    return first, itertools.chain([first], rows)


def without_late_columns(
    path: TableSource, first: Row, rows: Iterator[Row], optional: Collection[str | None]
) -> Iterator[Row]:
    """Yield the rows, refusing a column that would have been read if the first row had had it."""
    width = len(numbered(path, first, "obs"))
    further = (
        f"{prefix}_{width}" for prefix in ("obs", "next_obs") if f"{prefix}_0" in first.cells
    )
    lacking = {*filter(None, optional), *further, f"{MASK}_0"} - first.cells.keys()
    for row in rows:
        if late := row.cells.keys() & lacking:
            raise UserError(f"{row.where}, column {min(late)!r}: the first row lacks it")
        yield row


def encode(path: object, values: Array, codec: ObservationCodec, prefix: str) -> Array:
    """Check rows of flattened observations against the space, and cast them to the codec's type."""
    if values.shape[1] != codec.size:
        raise UserError(
            f"{path} has {values.shape[1]} {prefix} columns, and an observation has {codec.size}"
        )
    parts = np.split(values, np.cumsum([leaf.size for leaf in codec.leaves])[:-1], 1)
    try:
        checked = [leaf.check(part) for leaf, part in zip(codec.leaves, parts, strict=True)]
    except ValueError as error:
        raise UserError(f"{path}: the {prefix} columns do not fit the space: {error}") from error
    return np.concatenate(checked, 1, dtype=codec.dtype, casting="unsafe")


def require_action(row: Row, action: float, lowest: int, count: int) -> None:
    if action % 1 or not 0 <= action - lowest < count:
        advice = "; to take any numbers as names, set data.columns.action=action"
        raise UserError(
            f"{row.where}, column 'action': it should be a whole number from {lowest} to "
            f"{lowest + count - 1}, not {action:g}{advice * (count == MAX_ACTIONS)}"
        )
