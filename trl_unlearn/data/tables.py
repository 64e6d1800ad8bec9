"""Streams the rows of a CSV, TSV, JSON Lines, JSON or Parquet file."""

import csv
import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.opening import (
    MAX_LINE,
    lines_of,
    next_line,
    opened,
    require_cells,
    require_size,
    require_width,
    size_of,
)

logger = logging.getLogger(__name__)

MAX_JSON_LIST = 2 * 10**9  # It is parsed whole, where other tables are read a row at a time.
LINES_ABOVE_HEADER = 20
JSON_KINDS = ("json", "jsonl", "ndjson")
SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|"}
GAPS = re.compile(r"[\s-]+")

Value = TypeVar("Value")
HeaderTest = Callable[[Collection[str]], bool]


def column_name(name: object) -> str:
    """Normalise a column's name, so that `Response A`, `response-a` and `response_a` match."""
    return GAPS.sub("_", str(name).strip().casefold())


@dataclass(frozen=True)
class Row:
    """A row's cells by `column_name`. `where` gives its file and line, for error messages.

    `spellings` maps those names to the file's own.
    """

    where: str
    cells: dict[str, Any]
    separator: str = ""
    spellings: Mapping[str, str] = field(default_factory=dict)

    def spelling(self, column: str) -> str:
        """Return a column's name as the file spells it."""
        return self.spellings.get(column, column)

    @property
    def is_empty(self) -> bool:
        return all(
            cell is None or (isinstance(cell, str) and not cell.strip())
            for cell in self.cells.values()
        )

    def read(self, column: str, parse: Callable[[Any], Value]) -> Value:
        """Parse a cell. A ValueError from `parse` becomes a `UserError` that names the cell."""
        try:
            if self.cells.get(column) is None:
                raise ValueError("it has no value")
            return parse(self.cells[column])
        except ValueError as error:
            raise UserError(f"{self.where}, column {self.spelling(column)!r}: {error}") from error


def read_table(source: TableSource, has_columns: HeaderTest, wanted: str) -> Iterator[Row]:
    """Yield a file's rows, skipping blank lines. `wanted` describes what `has_columns` accepts."""
    path = Path(source)
    try:
        rows = _rows(path, has_columns)
        first = next(rows, None)
        if first is None:
            raise UserError(f"{path} has no rows")
        if not has_columns(first.cells):
            raise _NoHeaderError(first.cells, "")
        yield first
        yield from rows
    except _NoHeaderError as error:
        found = ", ".join(name[:40] for name in list(error.args[0])[:12])
        raise UserError(
            f"{path} needs the columns {wanted}; it has {found}{error.args[1]}"
        ) from None


class _NoHeaderError(Exception):
    """No header was found. The arguments are the names in its place, and any advice."""


def _kind(path: Path) -> str:
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def is_at_hand(source: TableSource) -> bool:
    """Return whether a table's files are still there."""
    return len(source.paths) == 1 and Path(source).is_file()


def is_table(path: Path) -> bool:
    return _kind(path) in ("parquet", *JSON_KINDS, *SEPARATORS)


def _rows(path: Path, has_columns: HeaderTest) -> Iterator[Row]:
    kind = _kind(path)
    if kind == "parquet":
        with opened(path, "rb") as file:
            yield from _parquet_rows(path, file)
    elif kind in JSON_KINDS:
        with opened(path) as file:
            yield from _json_rows(path, file)
    elif kind in SEPARATORS:
        with opened(path, newline="") as file:
            yield from _separated_rows(path, lines_of(path, file), SEPARATORS[kind], has_columns)
    elif not path.exists():
        raise UserError(f"cannot read {path}: No such file or directory")
    else:
        raise UserError(
            f"{path} should end in .csv, .tsv, .jsonl, .json or .parquet, or that and .gz"
        )


def _named(where: str, names: Collection[object]) -> list[str]:
    require_width(where, len(names))
    columns = [column_name(name) for name in names]
    if len(set(named := [column for column in columns if column])) < len(named):
        twice = next(a for a, b in itertools.pairwise(sorted(named)) if a == b)
        raise UserError(f"{where}: there are two columns {twice!r}")
    return columns


def _records(placed: Iterable[tuple[str, Any]]) -> Iterator[Row]:
    names: list[str] = []
    columns: list[str] = []
    spellings: dict[str, str] = {}
    for where, record in placed:
        if not isinstance(record, dict):
            raise UserError(f"{where}: a row should be an object, not {type(record).__name__}")
        if list(record) != names:
            names, columns = list(record), _named(where, record)
            spellings = dict(zip(columns, names, strict=True))
        if record:
            yield Row(where, dict(zip(columns, record.values(), strict=True)), "", spellings)


def _parquet_rows(path: Path, file: IO[bytes]) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(file)
        _named(str(path), table.schema_arrow.names)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        require_size(path, sum(group.total_byte_size for group in groups))
        require_cells(path, table.metadata.num_rows * table.metadata.num_columns)
        records = (record for batch in table.iter_batches(1024) for record in batch.to_pylist())
        yield from _records((f"{path}, row {n}", each) for n, each in enumerate(records, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path}: {error}") from error


def _json_rows(path: Path, file: IO[str]) -> Iterator[Row]:
    """Yield the rows of JSON Lines or a JSON list. `datasets` writes lines to a .json file."""
    start = 1
    while (first := next_line(file)).isspace() and len(first) <= MAX_LINE:
        start += 1
    if not first.lstrip().startswith("["):
        yield from _records(
            (f"{path}, line {number}", _parse_json(path, number, line.rstrip()))
            for number, line in enumerate(lines_of(path, file, first), start)
            if not line.isspace()
        )
    elif size_of(path, MAX_JSON_LIST) > MAX_JSON_LIST:
        raise UserError(
            f"{path} is one JSON list of more than {MAX_JSON_LIST / 1e9:g} GB: use JSON Lines"
        )
    else:
        records = _parse_json(path, start, first + file.read())
        yield from _records((f"{path}, record {n}", each) for n, each in enumerate(records, 1))


def _parse_json(path: Path, first_line: int, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: {error.msg}; "
            "the file should hold one list of objects, or one object on each line"
        ) from error
    except RecursionError:
        raise UserError(f"{path}, line {first_line}: it is nested too deeply") from None
    except ValueError as error:
        raise UserError(f"{path}, line {first_line}: {error}") from error


def _find_header(
    path: Path, top: list[str], separators: str, has_columns: HeaderTest
) -> tuple[int, str]:
    """Return the header's line, from 0, and the separator that finds the most columns in it."""

    @functools.lru_cache(len(separators))
    def names(line: str, separator: str) -> list[str]:
        return list(map(column_name, next(csv.reader([line], delimiter=separator), [])))

    def separator_of(line: str) -> str:
        return max(separators, key=lambda each: (has_columns(cut := names(line, each)), len(cut)))

    doubtful = 0
    for index, line in enumerate(top):
        require_width(f"{path}, line {index + 1}", max(map(line.count, separators)))
        found = names(line, separator := separator_of(line))
        if not has_columns(found):
            continue
        # One word, such as "text", in a row as wide as those above it is data, and not a header.
        is_data = any(has_columns([name]) for name in found) and any(
            1 < len(found) <= sum(map(bool, names(above, separator))) for above in top[:index]
        )
        if not is_data:
            return index, separator
        doubtful = doubtful or index + 1
    first = next(line for line in top if line.strip())
    raise _NoHeaderError(
        names(first, separator_of(first)),
        f"; if line {doubtful} is the header, remove what is above it" if doubtful else "",
    )


def _separated_rows(
    path: Path, lines: Iterator[str], separators: str, has_columns: HeaderTest
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    top = list(itertools.islice(lines, LINES_ABOVE_HEADER + 1))
    if not any(line.strip() for line in top):
        return
    skipped, separator = _find_header(path, top, separators, has_columns)
    if any(line.strip() for line in top[:skipped]):
        logger.warning("%s: the header is on line %d; what is above is not read", path, skipped + 1)

    reader = csv.reader(
        itertools.chain(top[skipped:], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in top[skipped],
        strict=True,
    )
    where = f"{path}, line {skipped + 1}"
    try:
        columns = _named(where, header := next(reader))
        spellings = dict(zip(columns, map(str.strip, header), strict=True))
        where = f"{path}, line {skipped + reader.line_num + 1}"
        for cells in reader:
            # Concatenated files repeat the header, perhaps after a byte-order mark.
            if cells[1:] == header[1:] and cells and cells[0].strip('\ufeff"') == header[0]:
                raise UserError(f"{where}: the header comes again")
            if separator == "\t":
                _require_no_swallowed_rows(where, columns, cells)
            if "".join(cells).strip():
                yield Row(where, _matched(where, columns, cells), separator, spellings)
            elif cells:
                yield Row(where, dict.fromkeys(columns, ""), separator, spellings)
            where = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(
            f"{where}: a quotation mark is not closed or not doubled ({error})"
        ) from error


def _require_no_swallowed_rows(where: str, columns: list[str], cells: list[str]) -> None:
    """Refuse a TSV cell that holds later rows, as when unquoted text starts with a quote mark."""
    for column, cell in zip(columns, cells, strict=False):
        if "\n" in cell and cell.count("\t") >= max(1, len(columns) - 1):
            raise UserError(
                f"{where}, column {column!r}: a quotation mark opens a text that seems to hold "
                "further rows; JSON Lines has no such doubt"
            )


def _matched(where: str, columns: list[str], cells: list[str]) -> dict[str, str]:
    if len(cells) < len(columns):
        raise UserError(f"{where}, column {columns[len(cells)]!r}: the row ends before it")
    if any(cells[len(columns) :]):
        raise UserError(
            f"{where}, column {len(columns) + 1}: the header has only {len(columns)}; "
            "put quotation marks around a text that holds the separator"
        )
    return dict(zip(columns, cells, strict=False))
