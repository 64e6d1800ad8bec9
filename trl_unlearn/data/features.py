"""Reads a table of features, from a file or from Python."""

import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trl_unlearn.core.errors import UserError, suggestion
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import parse_user
from trl_unlearn.core.table import TARGET, Table, plain_table
from trl_unlearn.core.table_source import TableFormat, TableSource
from trl_unlearn.data.arrays import is_npz, read_arrays
from trl_unlearn.data.cells import Cells
from trl_unlearn.data.conventions import file_evidence
from trl_unlearn.data.frames import by_column
from trl_unlearn.data.id_columns import with_no_hidden_ids
from trl_unlearn.data.ids import check_ids
from trl_unlearn.data.numbers import LARGEST_FEATURE
from trl_unlearn.data.opening import require_cells, require_width
from trl_unlearn.data.tables import Row, column_name, filled_rows, read_table

logger = logging.getLogger(__name__)

MAX_COLUMNS = 20_000
CELLS_PER_CHUNK, ROWS_PER_CHUNK = 2**20, 2**15
TOTALS = {"total", "totals", "grand total", "sum"}
# What pandas and R write for row numbers, and spreadsheets for a column without a name.
UNNAMED = re.compile(r"|unnamed:_\d+|__index_level_\d+__")


@dataclass(frozen=True)
class ColumnLayout:
    """Says how to read a table's columns. `target` is None for rows that are to be predicted.

    `kinds` maps each column to read, the target included, to whether it is text. Without it, every
    column in `only`, or else not in `ignore`, is read, and its kind is inferred. `is_checked` lets
    an ambiguous 1,125 be a fraction, because the caller would notice a misread number. With
    `seeks_users`, a file that seems to have ids outside the user column is refused. For any file
    after the training file, `styles` has that one's `Table.column_styles`. With `keeps_written`, a
    text column's styles are its `Cells.written`. Each pair of `twins` is text if either one is.
    """

    target: str | None
    user_column: str | None = None
    kinds: Mapping[str, bool] | None = None
    ignore: Collection[str] = ()
    categories: Collection[str] = ()
    is_checked: bool = False
    seeks_users: bool = False
    only: Collection[str] | None = None
    styles: Mapping[str, Collection[str]] | None = None
    keeps_written: bool = False
    twins: Collection[tuple[str, str]] = ()


def read_features(path: TableSource, layout: ColumnLayout) -> Table:
    return table_from_rows(path, _rows(path, layout), layout)


def feature_chunks(path: TableSource, layout: ColumnLayout) -> Iterator[Table]:
    """Read a file whose columns' `kinds` are known, a bounded number of rows at a time."""
    return chunks_from_rows(path, _rows(path, layout), layout)


def _rows(path: TableSource, layout: ColumnLayout) -> Iterator[Row]:
    if is_npz(path):
        rows = _npz_rows(path)
    elif layout.target is not None:
        wanted = f"{layout.target} (data.target) and at least one more"
        rows = read_table(path, lambda names: layout.target in names and len(names) > 1, wanted)
    else:
        known = set(layout.kinds or ())
        least = min(2, len(known))
        rows = read_table(
            path, lambda names: len(known & set(names)) >= least, ", ".join(layout.kinds or ())
        )
    rows = filled_rows(path, rows, is_answered=layout.target is None)
    if layout.seeks_users:
        rows = with_no_hidden_ids(
            path, rows, layout.user_column, "data.user_column", [layout.target]
        )
    return rows


def features_from(given: Any, layout: ColumnLayout, keys: TableFormat | None = None) -> Table:
    """Build a table from an `[n, d]` array in column order, a data frame, a dict or records."""
    given = given.detach().cpu().numpy() if hasattr(given, "detach") else given
    given, kinds = by_column(given), layout.kinds or {}
    names: list[Any] = list(kinds)
    try:
        if isinstance(given, Mapping):
            names, given = list(given), np.array([list(each) for each in given.values()], object).T
        elif isinstance(given, list) and given and all(isinstance(row, Mapping) for row in given):
            names = list({name: None for row in given for name in row})
            given = [[row.get(name) for name in names] for row in given]
        cells = given if isinstance(given, np.ndarray) else np.array(given, object)
    except (TypeError, ValueError) as error:
        raise UserError(f"features should be rows or columns of equal length: {error}") from error
    if cells.ndim != 2 or cells.shape[1] != len(names):
        raise UserError(
            f"features should have the shape [n, {len(names)}], for "
            f"{', '.join(map(str, names)):.200}; not {list(cells.shape)}"
        )
    is_plain = cells.dtype.kind in "biuf" and not any(kinds.values())
    if is_plain and not (np.abs(cells.astype(float)) > LARGEST_FEATURE).any():
        return plain_table(
            dict(zip(kinds, cells.T.astype(float), strict=True)), np.zeros(len(cells))
        )
    columns, cells = list(map(column_name, names)), _dated(cells)
    rows = (
        Row(f"features, row {number} (from 0)", dict(zip(columns, row.tolist(), strict=True)))
        for number, row in enumerate(cells)
    )
    source = TableSource(argument="features", format=keys or TableFormat())
    return table_from_rows(source, rows, layout, may_be_empty=True)


def _dated(cells: Array) -> Array:
    """Round any dates to microseconds, since `tolist` turns nanoseconds into plain numbers."""
    return cells.astype("datetime64[us]") if cells.dtype.kind == "M" else cells


def _npz_rows(path: TableSource) -> Iterator[Row]:
    """Yield an NPZ file's rows. An `[n, d]` array `x` gives the columns `x_0`, `x_1` and so on."""
    arrays = {name: _dated(each) for name, each in read_arrays(path).items()}
    if len({each.shape[:1] for each in arrays.values()}) != 1 or any(
        not 1 <= each.ndim <= 2 for each in arrays.values()
    ):
        shapes = ", ".join(f"{name} {list(each.shape)}" for name, each in arrays.items())
        raise UserError(f"{path} should hold arrays [n] or [n, d] of one n; it has {shapes:.200}")
    if not any(each.size for each in arrays.values()):
        raise UserError(f"{path} has no rows")
    require_width(path, sum(each[0].size for each in arrays.values()), MAX_COLUMNS)
    names = [
        name if each.shape[1:] in ((), (1,)) else f"{name}_{at}"
        for name, each in arrays.items()
        for at in range(each.shape[1] if each.ndim == 2 else 1)
    ]
    if len(set(names)) < len(names):
        raise UserError(f"{path}: an array has the name of another one's column")
    for number, parts in enumerate(zip(*arrays.values(), strict=True)):
        cells = (cell for part in parts for cell in np.atleast_1d(part).tolist())
        decoded = (
            cell.decode(errors="surrogateescape") if isinstance(cell, bytes) else cell
            for cell in cells
        )
        yield Row(f"{path}, row {number} (from 0)", dict(zip(names, decoded, strict=True)))


def table_from_rows(
    source: TableSource, rows: Iterable[Row], layout: ColumnLayout, may_be_empty: bool = False
) -> Table:
    """Collect a source's rows into typed columns."""
    return _collect(source, rows, layout, {}, set(), may_be_empty)


def chunks_from_rows(
    source: TableSource, rows: Iterable[Row], layout: ColumnLayout
) -> Iterator[Table]:
    """Collect rows into tables of bounded size. A chunk may not contradict an earlier one."""
    size = min(ROWS_PER_CHUNK, CELLS_PER_CHUNK // len(layout.kinds or [None]))
    rows, cells, seen = iter(rows), dict[str, Cells](), set[str]()
    for first in rows:
        chunk = itertools.chain([first], itertools.islice(rows, size - 1))
        yield _collect(source, chunk, layout, cells, seen)
    if not seen:
        raise UserError(f"{source} has no rows")


def _collect(
    source: TableSource,
    rows: Iterable[Row],
    layout: ColumnLayout,
    cells: dict[str, Cells],
    seen: set[str],
    may_be_empty: bool = False,
) -> Table:
    """Build a table. What its rows show of the columns is left in `cells` and `seen`."""
    before: Collection[str] = ()
    users, count, separator = [], 0, ""
    for row in rows:
        if row.cells.keys() != before:
            cells |= _new_columns(row, seen, layout, count)
            before = row.cells.keys()
            present = [(name, cells[name]) for name in before if name in cells]
            for _, column in present:
                column.pad(count)
        for name, column in present:
            column.add(row.cells[name], row.where)
        if layout.user_column in seen:
            users.append(row.read(layout.user_column, parse_user))
        count, separator = count + 1, row.separator
    last_cells = row.cells.values() if count and layout.target else ()
    if TOTALS & {str(cell).strip().casefold() for cell in last_cells}:
        logger.warning("%s looks like a row of totals, and is read like any other", row.where)
    if not count and not may_be_empty:
        raise UserError(f"{source} has no rows")
    if not count:
        cells = {name: Cells(name) for name in layout.kinds or ()}
        seen = set(cells)
    needed = [
        layout.target,
        *(layout.kinds or (*layout.ignore, *layout.categories, *(layout.only or ()))),
    ]
    if absent := next((name for name in needed if name is not None and name not in seen), None):
        raise UserError(f"{source} has no column {absent!r}{suggestion(absent, seen)}")
    check_ids(source, set(users))

    require_cells(source, count * len(cells))
    for column in cells.values():
        column.pad(count)
    columns, styles = _typed(cells, layout, source.format, separator)
    target = np.zeros(count) if layout.target is None else columns.pop(layout.target)
    if not columns:
        raise UserError(f"{source} has no column of features beside the target")
    return replace(plain_table(columns, target, users or None), styles=styles)


def _new_columns(
    row: Row, seen: set[str], layout: ColumnLayout, rows_before: int
) -> dict[str, Cells]:
    new = [name for name in row.cells if name not in seen]
    seen.update(new)
    require_width(row.where, len(seen), MAX_COLUMNS)
    if rows_before and layout.user_column in new:
        raise UserError(f"{row.where}, column {layout.user_column!r}: the first row lacks it")
    found = {}
    for name in new:
        if layout.kinds is not None:
            is_read = name in layout.kinds
        elif layout.only is not None:
            is_read = name in layout.only
        elif UNNAMED.fullmatch(name) and name != layout.target:
            is_read = False
            if row.cells[name] not in ("", None) and name != layout.user_column:
                logger.warning("%s: a column without a name is not read", row.where)
        else:
            is_read = name != layout.user_column and name not in layout.ignore
        if is_read:
            found[name] = Cells(name, name in layout.categories)
    return found


def _typed(
    cells: dict[str, Cells], layout: ColumnLayout, keys: TableFormat, separator: str
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return each column as numbers or texts, and the styles of those that are not plain."""
    kinds = layout.kinds or {
        name: name in layout.categories or each.looks_like_text() for name, each in cells.items()
    }
    kinds = {**kinds, **{name: any(map(kinds.get, pair)) for pair in layout.twins for name in pair}}
    listed = {name: TARGET if name == layout.target else name for name in kinds}
    forms = {name: cells[name].forms for name in kinds if not kinds[name]}
    known = layout.styles
    trained = None if known is None else {name: known.get(listed[name], ()) for name in forms}
    evidence = file_evidence(forms, trained, keys, separator)
    columns, styles = {}, dict[str, Array]()
    for name, key in listed.items():
        if kinds[name]:
            columns[name] = cells[name].texts()
            style = cells[name].written() if layout.keeps_written else None
        else:
            before = None if trained is None else trained[name]
            columns[name], style = cells[name].numbers(evidence[name], before, layout.is_checked)
        styles |= {} if style is None else {key: style}
        cells[name].clear()
    return columns, styles
