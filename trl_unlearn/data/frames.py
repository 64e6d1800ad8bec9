"""Streams the records of a pandas table, an Arrow table, a Parquet file or a `datasets` set."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.data.opening import require_cells, require_size

BATCH = 1024


class Records(NamedTuple):
    """The names of a table's columns, and each row's cells as plain Python values."""

    names: Sequence[Any]
    rows: Iterator[Sequence[Any]]


def records_in_memory(name: object, table: Any, split: str | None) -> Records:
    """Read a table that was passed in Python. `split` chooses among a `DatasetDict`'s."""
    # A library whose table this is has been imported already.
    if (pandas := sys.modules.get("pandas")) and isinstance(table, pandas.DataFrame):
        return _pandas_records(table)
    if hasattr(type(table), "with_format"):
        return _set_records(name, table, split)
    import pyarrow

    if not hasattr(table, "__arrow_c_stream__"):
        raise UserError(f"{name} should be a pandas table, an Arrow table or a datasets.Dataset")
    batches = pyarrow.RecordBatchReader.from_stream(table)
    return _arrow_records(batches.schema, batches, len(table))


def by_column(given: Any) -> Any:
    """Return a table that names its columns as a dict of them, and anything else as it is."""
    if hasattr(type(given), "column_names"):
        with reading("the table"):
            names, rows = records_in_memory("the table", given, None)
            columns = [*zip(*rows, strict=True)] or [()] * len(names)
        return dict(zip(names, columns, strict=True))
    if hasattr(given, "columns") and all(isinstance(name, str) for name in given.columns):
        return {name: given[name] for name in given.columns}
    return given


def parquet_records(path: Path, file: IO[bytes]) -> Records:
    from pyarrow import parquet

    table = parquet.ParquetFile(file)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    require_size(path, sum(group.total_byte_size for group in groups))
    require_cells(path, table.metadata.num_rows * table.metadata.num_columns)
    return _arrow_records(table.schema_arrow, table.iter_batches(BATCH), table.metadata.num_rows)


def saved_set_records(path: Path, part: str | None, split: str | None) -> Records:
    """Read a folder of `save_to_disk`. Its files are mapped into memory, and not copied."""
    loaded = _datasets(path).load_from_disk(str(path.absolute()), keep_in_memory=False)
    if part and not isinstance(loaded, Mapping):
        raise UserError(f"{path} has no splits: leave out #{part}")
    return _set_records(path, loaded, part or split, is_named=bool(part))


def hub_records(name: str, part: str | None, split: str | None) -> Records:
    """Stream a data set from the Hub, so that no copy stays. `part` is `[config/]split`."""
    config, _, named = (part or "").rpartition("/")
    # A name without an owner may be one of the library's own loaders, such as `csv`.
    if name.count("/") != 1 or Path(name).exists():
        raise UserError(f"a Hugging Face data set is named owner/name, and is no folder: {name!r}")
    loaded = _datasets(name).load_dataset(name, config or None, streaming=True)
    return _set_records(name, loaded, named or split, is_named=bool(named))


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Report any error of a library as a `UserError`: they let through errors of every class."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"cannot read {name}: {' '.join(str(error).split()):.400}") from error


def _datasets(name: object) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise UserError(
            f"to read {name} as a Hugging Face data set, `pip install 'trl_unlearn[text]'`"
        ) from error
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise UserError(f"reading {name} needs datasets 4 or later, which runs no remote code")
    return datasets


def _set_records(name: object, data: Any, split: str | None, is_named: bool = False) -> Records:
    if isinstance(data, Mapping):
        if split not in data and (
            is_named or len(data) != 1 or {split, *data} == {"test", "train"}
        ):
            raise UserError(
                f"{name} has the splits {', '.join(map(str, data))}: name one, as in PATH#SPLIT"
            )
        data = data[split] if split in data else next(iter(data.values()))
    batches = data.with_format("arrow").iter(BATCH)
    if (first := next(batches, None)) is None:
        return Records(data.column_names or [], iter(()))
    words = {key: getattr(each, "names", None) for key, each in (data.features or {}).items()}

    def rows() -> Iterator[Sequence[Any]]:
        batch = first
        while batch is not None:
            if set(batch.column_names) != set(first.column_names):
                raise UserError(f"the files of {name} have different columns")
            columns = (
                _as_words(batch[key].to_pylist(), words.get(key)) for key in first.column_names
            )
            yield from zip(*columns, strict=True)
            batch = next(batches, None)

    return Records(first.column_names, rows())


def _as_words(cells: list[Any], words: list[str] | None) -> list[Any]:
    """Replace the numbers of a ClassLabel column with its names. A missing label is -1."""
    if words is None:
        return cells
    return [None if cell is None or cell < 0 else words[cell] for cell in cells]


def _arrow_records(schema: Any, batches: Iterable[Any], count: int) -> Records:
    rows: Iterator[Sequence[Any]] = (
        row
        for batch in batches
        for start in range(0, len(batch), BATCH)
        for row in zip(*(each.to_pylist() for each in batch.slice(start, BATCH)), strict=True)
    )
    # pandas keeps an index of evenly spaced numbers in the metadata alone.
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] not in (None, *schema.names):
            numbers = range(index["start"], index["stop"], index["step"])
            if len(numbers) == count:
                numbered = ((number, *row) for number, row in zip(numbers, rows, strict=True))
                return Records([index["name"], *schema.names], numbered)
    return Records(schema.names, rows)


def _pandas_records(frame: Any) -> Records:
    levels = [name for name in frame.index.names if name not in (None, *frame.columns)]

    def rows() -> Iterator[Sequence[Any]]:
        for start in range(0, len(frame), BATCH):
            some = frame.iloc[start : start + BATCH]
            columns = [
                *map(some.index.get_level_values, levels),
                *(each for _, each in some.items()),
            ]
            yield from zip(*map(_plain_cells, columns), strict=True)

    return Records([*levels, *frame.columns], rows())


def _plain_cells(column: Any) -> list[Any]:
    return [
        None if is_gap else cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
        for cell, is_gap in zip(column.tolist(), column.isna().tolist(), strict=True)
    ]
