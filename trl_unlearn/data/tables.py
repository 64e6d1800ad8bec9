"""Streams the rows of a table, wherever it lies and however it was saved."""

import csv
import itertools
import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data import frames, workbooks
from trl_unlearn.data.headers import (
    LINES_ABOVE_HEADER,
    ROWS_COMPARED,
    Header,
    HeaderTest,
    Wanted,
    find_header,
)
from trl_unlearn.data.headers import column_name as column_name
from trl_unlearn.data.opening import (
    MAX_LINE,
    lines_of,
    next_line,
    opened,
    opened_text,
    require_width,
    size_of,
)
from trl_unlearn.data.table_files import (
    TableFile,
    endings,
    files_to_read,
    hub_name,
    is_saved_set,
    kind_of,
)

logger = logging.getLogger(__name__)

MAX_JSON_LIST = 2 * 10**9  # It is parsed whole, where other tables are read a row at a time.
# The characters at the top of a file among which a header is looked for.
MAX_TOP = 10**6
JSON_KINDS = ("json", "jsonl", "ndjson")
SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|", "txt": "\t,;|"}

Value = TypeVar("Value")


@dataclass(slots=True)  # Not frozen, which would slow the making of each.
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
        for cell in self.cells.values():  # Faster than `all`, and this is asked of every row.
            if cell.strip() if isinstance(cell, str) else cell is not None:
                return False
        return True

    def read(self, column: str, parse: Callable[[Any], Value]) -> Value:
        """Parse a cell. A ValueError from `parse` becomes a `UserError` that names the cell."""
        try:
            if self.cells.get(column) is None:
                raise ValueError("it has no value")
            return parse(self.cells[column])
        except ValueError as error:
            raise UserError(f"{self.where}, column {self.spelling(column)!r}: {error}") from error


def read_table(source: TableSource, has_columns: HeaderTest, wanted: str) -> Iterator[Row]:
    """Yield a table's rows, skipping blank lines. `wanted` describes what `has_columns` accepts."""
    needs = Wanted(has_columns, wanted, source.format)
    first: tuple[object, Row] | None = None
    has_rows = False
    for name, has_fixed_columns, rows in _parts(source, needs):
        if (row := next(rows, None)) is None:
            continue
        if not has_columns(row.cells):
            raise needs.lacking(name, [*map(row.spelling, row.cells)])
        if has_fixed_columns:
            _require_same_columns(*(first := first or (name, row)), name, row)
        has_rows = True
        yield row
        yield from rows
    if not has_rows:
        raise UserError(f"{source} has no rows")


def filled_rows(source: TableSource, rows: Iterable[Row], is_answered: bool) -> Iterator[Row]:
    """Skip empty rows. If each row `is_answered`, a file's get a warning, and a frame's stay."""
    gap = None
    for row in rows:
        if row.is_empty and (source.paths or not is_answered):
            gap = gap or row.where
            continue
        if gap and is_answered:
            logger.warning("%s: empty rows get no line in the result", gap)
            is_answered = False
        yield row


def _parts(source: TableSource, wanted: Wanted) -> Iterator[tuple[object, bool, Iterator[Row]]]:
    """Yield each file's name, whether all its rows have the same columns, and those rows."""
    if not source.paths:
        read = partial(frames.records_in_memory, source, source.table, source.split)
        yield source, True, _library_rows(source, read)
    elif hub := hub_name(source):
        name = f"{source}, which is no file here, as a Hugging Face data set"
        yield (
            source,
            True,
            _library_rows(source, partial(frames.hub_records, *hub, source.split), name),
        )
    else:
        for file in files_to_read(source):
            if file.folder_cells:
                rows = _with_folder_cells(file, wanted, source.split)
            else:
                rows = _file_rows(file, wanted, source.split)
            yield file.path, kind_of(file.path) not in JSON_KINDS, rows


def _require_same_columns(name: object, row: Row, other_name: object, other: Row) -> None:
    if odd := (row.cells.keys() ^ other.cells.keys()) - {""}:
        has, lacks = (name, other_name) if min(odd) in row.cells else (other_name, name)
        raise UserError(
            f"{has} has the column {other.spellings.get(min(odd), row.spelling(min(odd)))!r}, and "
            f"{lacks} has not: the files of a table need the same columns"
        )


def _with_folder_cells(file: TableFile, wanted: Wanted, split: str | None) -> Iterator[Row]:
    """Yield a file's rows with a cell for each `key=value` folder, unless it has that column."""
    spellings = {column_name(key): key for key in file.folder_cells}
    cells = {name: file.folder_cells[key] for name, key in spellings.items()}
    inner = wanted._replace(has_columns=lambda names: wanted.has_columns({*names, *cells}))
    for row in _file_rows(file, inner, split):
        added = dict.fromkeys(cells) if row.is_empty else cells
        yield Row(row.where, added | row.cells, row.separator, {**spellings, **row.spellings})


def _file_rows(file: TableFile, wanted: Wanted, split: str | None) -> Iterator[Row]:
    path, kind = file.path, kind_of(file.path)
    if is_saved_set(path):
        yield from _library_rows(path, partial(frames.saved_set_records, path, file.part, split))
    elif kind == "xlsx":
        with opened(path) as binary, frames.reading(path):
            yield from _workbook_rows(file, workbooks.Workbook(path, binary), wanted)
    elif file.part:
        raise UserError(f"{path} has no sheets or splits: leave out #{file.part}")
    elif kind == "parquet":
        with opened(path) as binary:
            yield from _library_rows(path, partial(frames.parquet_records, path, binary))
    elif kind in JSON_KINDS:
        with opened_text(path) as text:
            yield from _json_rows(path, text)
    elif kind in SEPARATORS:
        with opened_text(path) as text:
            yield from _separated_rows(str(path), lines_of(path, text), SEPARATORS[kind], wanted)
    else:
        raise UserError(f"{path} should end in {endings()}")


def _library_rows(
    name: object, read: Callable[[], frames.Records], described: object = None
) -> Iterator[Row]:
    with frames.reading(described or name):
        names, rows = read()
        columns, spellings = _named(place := str(name), names)
        for number, cells in enumerate(rows, 1):
            yield Row(
                f"{place}, row {number}", dict(zip(columns, cells, strict=True)), "", spellings
            )


def _named(where: str, names: Collection[object]) -> tuple[list[str], dict[str, str]]:
    """Return the normalised names, and the spelling of each."""
    require_width(where, len(names))
    columns = [column_name(name) for name in names]
    if len(set(named := [column for column in columns if column])) < len(named):
        twice = next(a for a, b in itertools.pairwise(sorted(named)) if a == b)
        raise UserError(f"{where}: there are two columns {twice!r}")
    return columns, {column: str(name).strip() for column, name in zip(columns, names, strict=True)}


def _records(placed: Iterable[tuple[str, Any]]) -> Iterator[Row]:
    names: list[str] = []
    columns: list[str] = []
    spellings: dict[str, str] = {}
    for where, record in placed:
        if not isinstance(record, dict):
            raise UserError(f"{where}: a row should be an object, not {type(record).__name__}")
        if list(record) != names:
            names, (columns, spellings) = list(record), _named(where, record)
        if record:
            yield Row(where, dict(zip(columns, record.values(), strict=True)), "", spellings)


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


def _workbook_rows(file: TableFile, book: workbooks.Workbook, wanted: Wanted) -> Iterator[Row]:
    """Yield the rows of the sheet that is named, or else of the only one that has the columns."""
    sheets = book.sheet_names
    if file.part and file.part not in sheets:
        raise UserError(f"{file.path} has no sheet {file.part!r}, but {', '.join(sheets)}")
    found, errors = {}, []
    for name in [file.part] if file.part else book.visible_names:
        place = f"{file.path}#{name}" if len(sheets) > 1 else str(file.path)
        rows = book.rows(name)
        top = list(itertools.islice(rows, LINES_ABOVE_HEADER + ROWS_COMPARED))
        width = max(map(len, top), default=0)
        texts = [[*map(str, row), *[""] * (width - len(row))] for row in top]
        try:
            if width:
                found[name] = place, find_header(place, texts, wanted), itertools.chain(top, rows)
        except UserError as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    # A sheet that has the header outranks those that would only take the names given.
    found = {name: each for name, each in found.items() if each[1].line is not None} or found
    if len(found) > 1:
        raise UserError(
            f"{file.path} has several sheets with these columns, {', '.join(found)}: name one, "
            f"as in '{file.path}#{next(iter(found))}'"
        )
    for place, header, rows in found.values():
        if errors:
            logger.warning("%s is read, and the other sheets are not", place)
        columns, spellings = _named(place, header.names)
        _warn_of_lines_above(place, header)
        start = 0 if header.line is None else header.line + 1
        for number, cells in enumerate(itertools.islice(rows, start, None), start + 1):
            where = f"{place}, row {number}"
            if cells and cells == [*header.names][: len(cells)] and wanted.fits(cells):
                raise UserError(f"{where}: the header comes again")
            if len(cells) > len(columns):
                raise UserError(f"{where}, column {len(cells)}: it has no name in the header")
            if cells:
                yield Row(
                    where, dict(itertools.zip_longest(columns, cells, fillvalue="")), "", spellings
                )


def _warn_of_lines_above(name: str, header: Header) -> None:
    if header.line and header.has_text_above:
        logger.warning(
            "%s: the header is on line %d; what is above is not read", name, header.line + 1
        )


def _top_lines(name: str, lines: Iterator[str], separators: str) -> list[str]:
    """Take the lines in which a header may be, and some rows more if they are short."""
    top, size = [], 0
    for line in itertools.islice(lines, LINES_ABOVE_HEADER + ROWS_COMPARED):
        top.append(line)
        if len(top) <= LINES_ABOVE_HEADER + 1:
            require_width(f"{name}, line {len(top)}", max(map(line.count, separators)))
        if (size := size + len(line)) > MAX_TOP and len(top) > LINES_ABOVE_HEADER:
            break
    return top


def _cut(line: str, separator: str) -> list[str]:
    spaced = f"{separator} " in line
    return next(csv.reader([line], delimiter=separator, skipinitialspace=spaced), [])


def _separator(top: list[str], separators: str, wanted: Wanted) -> str:
    """Return the separator that finds the columns in the earliest line, or else the most cells."""
    lines = [line for line in top[: LINES_ABOVE_HEADER + 1] if line.strip()]
    for line in lines:
        cuts = {each: _cut(line, each) for each in separators}
        if fitting := [each for each in separators if wanted.fits(cuts[each])]:
            return max(fitting, key=lambda each: len(cuts[each]))
    given = len(wanted.format.column_names or ())

    def evidence(separator: str) -> tuple[int, int]:
        widths = [len(_cut(line, separator)) for line in lines]
        return widths.count(given) * (given > 1), sum(
            widths.count(each) * (each > 1) for each in widths
        )

    return max(separators, key=evidence)


def _separated_rows(
    name: str, lines: Iterator[str], separators: str, wanted: Wanted
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    top = _top_lines(name, lines, separators)
    if not any(line.strip() for line in top):
        return
    separator = _separator(top, separators, wanted)
    found = find_header(name, [_cut(line, separator) for line in top], wanted)
    _warn_of_lines_above(name, found)
    skipped = found.line or 0
    reader = csv.reader(
        itertools.chain(top[skipped:], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in next(filter(str.strip, top[skipped:])),
        strict=True,
    )
    where = f"{name}, line {skipped + 1}"
    try:
        header = list(found.names) if found.line is None else next(reader)
        columns, spellings = _named(where, header)
        width, last = len(columns), header[-1]
        where = f"{name}, line {skipped + reader.line_num + 1}"
        for cells in reader:
            if separator == "\t":
                _require_no_swallowed_rows(where, columns, cells)
            if len(cells) == width and cells[-1] != last and cells[0].strip():
                yield Row(where, dict(zip(columns, cells, strict=False)), separator, spellings)
            # Concatenated files repeat the header, perhaps after a byte-order mark.
            elif cells and cells[1:] == header[1:] and cells[0].strip('\ufeff"') == header[0]:
                raise UserError(f"{where}: the header comes again")
            elif "".join(cells).strip():
                yield Row(where, _matched(where, columns, cells), separator, spellings)
            elif cells:
                yield Row(where, dict.fromkeys(columns, ""), separator, spellings)
            where = f"{name}, line {skipped + reader.line_num + 1}"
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
