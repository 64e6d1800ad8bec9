"""The rows of a CSV, TSV, JSON Lines, JSON or Parquet file, each knowing where it stood."""

import csv
import functools
import gzip
import itertools
import json
import logging
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from trl_unlearn.core.errors import UserError

logger = logging.getLogger(__name__)

MAX_BYTES = 8 * 10**9
MAX_LINE = 10**9
LINES_ABOVE_HEADER = 20
JSON_KINDS = ("json", "jsonl", "ndjson")
SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|"}

Value = TypeVar("Value")
HeaderTest = Callable[[Collection[str]], bool]


def column_name(name: object) -> str:
    """`Response A`, `response-a` and `response_a` are one column."""
    return _plain_name(str(name))


@functools.lru_cache(maxsize=2**14)  # JSON and Parquet name the columns again in every row.
def _plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


@dataclass(frozen=True)
class Row:
    where: str
    cells: dict[str, Any]

    @property
    def is_empty(self) -> bool:
        return all(
            cell is None or (isinstance(cell, str) and not cell.strip())
            for cell in self.cells.values()
        )

    def read(self, column: str, parse: Callable[[Any], Value]) -> Value:
        """`parse` raises ValueError with what is wrong with the cell."""
        try:
            if self.cells.get(column) is None:
                raise ValueError("it has no value")
            return parse(self.cells[column])
        except ValueError as error:
            raise UserError(f"{self.where}, column {column!r}: {error}") from error


def read_table(path: Path, has_columns: HeaderTest, wanted: str) -> Iterator[Row]:
    """Blank lines are passed over. `wanted` says in words what `has_columns` looks for."""
    try:
        rows = _rows(path, has_columns)
        first = next(rows, None)
        if first is None:
            raise UserError(f"{path} has no rows")
        if not has_columns(first.cells):
            raise _NoHeaderError(first.cells)
        yield first
        yield from rows
    except _NoHeaderError as error:
        found = ", ".join(name[:40] for name in list(error.args[0])[:12])
        raise UserError(f"{path} needs the columns {wanted}; it has {found}") from None
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.end]
        raise UserError(f"{path} is not UTF-8 text, at {near!r}: save it as that") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {cause}") from error


class _NoHeaderError(Exception):
    """Holds the names that stood where the header should."""


def _kind(path: Path) -> str:
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def is_table(path: Path) -> bool:
    return _kind(path) in ("parquet", *JSON_KINDS, *SEPARATORS)


def _rows(path: Path, has_columns: HeaderTest) -> Iterator[Row]:
    opener: Callable[..., IO[Any]] = gzip.open if path.name.lower().endswith(".gz") else open
    kind = _kind(path)
    _require_size(path, path.stat().st_size)
    if kind == "parquet":
        with opener(path, "rb") as file:
            yield from _parquet_rows(path, file)
    elif kind in JSON_KINDS:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield from _json_rows(path, _lines(path, file))
    elif kind in SEPARATORS:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield from _separated_rows(path, _lines(path, file), SEPARATORS[kind], has_columns)
    else:
        raise UserError(
            f"{path} should end in .csv, .tsv, .jsonl, .json or .parquet, or that and .gz"
        )


def _require_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path} holds more than the {MAX_BYTES / 1e9:g} GB supported")


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    size = 0
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise UserError(f"{path} has a line of more than {MAX_LINE:,} characters")
        _require_size(path, size := size + len(line))
        yield line


def _named(where: str, names: Iterable[object]) -> list[str]:
    columns = [column_name(name) for name in names]
    if len(set(named := [column for column in columns if column])) < len(named):
        twice = next(a for a, b in itertools.pairwise(sorted(named)) if a == b)
        raise UserError(f"{where}: there are two columns {twice!r}")
    return columns


def _records(placed: Iterable[tuple[str, Any]]) -> Iterator[Row]:
    for where, record in placed:
        if not isinstance(record, dict):
            raise UserError(f"{where}: a row should be an object, not {type(record).__name__}")
        if record:
            yield Row(where, dict(zip(_named(where, record), record.values(), strict=True)))


def _parquet_rows(path: Path, file: IO[bytes]) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(file)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        _require_size(path, sum(group.total_byte_size for group in groups))
        records = (record for batch in table.iter_batches(1024) for record in batch.to_pylist())
        yield from _records((f"{path}, row {n}", each) for n, each in enumerate(records, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path}: {error}") from error


def _json_rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    """Either ending may hold either form: `datasets` writes JSON Lines to a .json file."""
    numbered = itertools.dropwhile(lambda each: each[1].isspace(), enumerate(lines, 1))
    if (first := next(numbered, None)) is None:
        return
    if first[1].lstrip().startswith("["):
        records = _parse_json(path, first[0], first[1] + "".join(lines))
        yield from _records((f"{path}, record {n}", each) for n, each in enumerate(records, 1))
    else:
        yield from _records(
            (f"{path}, line {number}", _parse_json(path, number, line.rstrip()))
            for number, line in itertools.chain([first], numbered)
            if not line.isspace()
        )


def _parse_json(path: Path, first_line: int, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: {error.msg}; "
            "the file should hold one list of objects, or one object on each line"
        ) from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first_line}: {error}") from error


def _find_header(top: list[str], separators: str, has_columns: HeaderTest) -> tuple[int, str]:
    """The header's line, from 0, and the separator that finds the most columns in it."""

    def names(line: str, separator: str) -> list[str]:
        return list(map(column_name, next(csv.reader([line], delimiter=separator), [])))

    def separator_of(line: str) -> str:
        return max(separators, key=lambda each: (has_columns(cut := names(line, each)), len(cut)))

    for index, line in enumerate(top):
        found = names(line, separator := separator_of(line))
        # One word, such as "text", in a row as wide as those above it is data, and not a header.
        is_data = any(has_columns([name]) for name in found) and any(
            1 < len(found) <= sum(map(bool, names(above, separator))) for above in top[:index]
        )
        if has_columns(found) and not is_data:
            return index, separator
    first = next(line for line in top if line.strip())
    raise _NoHeaderError(names(first, separator_of(first)))


def _separated_rows(
    path: Path, lines: Iterator[str], separators: str, has_columns: HeaderTest
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    top = list(itertools.islice(lines, LINES_ABOVE_HEADER + 1))
    if not any(line.strip() for line in top):
        return
    skipped, separator = _find_header(top, separators, has_columns)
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
        where = f"{path}, line {skipped + reader.line_num + 1}"
        for cells in reader:
            if cells == header:
                raise UserError(f"{where}: the header comes again")
            if separator == "\t":
                _require_no_swallowed_rows(where, columns, cells)
            if any(cell.strip() for cell in cells):
                yield _matched(where, columns, cells)
            elif cells:
                yield Row(where, dict.fromkeys(columns, ""))
            where = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(
            f"{where}: a quotation mark is not closed or not doubled ({error})"
        ) from error


def _require_no_swallowed_rows(where: str, columns: list[str], cells: list[str]) -> None:
    """Many TSV files are not quoted, and a text that starts with a quotation mark then runs on."""
    for column, cell in zip(columns, cells, strict=False):
        if "\n" in cell and cell.count("\t") >= max(1, len(columns) - 1):
            raise UserError(
                f"{where}, column {column!r}: a quotation mark opens a text that seems to hold "
                "further rows; JSON Lines has no such doubt"
            )


def _matched(where: str, columns: list[str], cells: list[str]) -> Row:
    if len(cells) < len(columns):
        raise UserError(f"{where}, column {columns[len(cells)]!r}: the row ends before it")
    if any(cells[len(columns) :]):
        raise UserError(
            f"{where}, column {len(columns) + 1}: the header has only {len(columns)}; "
            "put quotation marks around a text that holds the separator"
        )
    return Row(where, dict(zip(columns, cells, strict=False)))
