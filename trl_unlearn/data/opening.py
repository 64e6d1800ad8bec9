"""Opens a user's file, plain or gzipped, within the limits on its size."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.data.decoding import as_text

MAX_BYTES = 8 * 10**9
MAX_LINE = 10**8
MAX_COLUMNS = 500_000


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Open a plain or gzipped file, and turn any error in reading it into a `UserError`."""
    opener: Any = gzip.open if _is_gzipped(path) else open
    try:
        require_size(path, size_of(path, MAX_BYTES))
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {cause}") from error


@contextmanager
def opened_text(path: Path) -> Iterator[IO[str]]:
    with opened(path) as file, as_text(path, file, MAX_LINE) as text:
        yield text


def _is_gzipped(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


def size_of(path: Path, enough: int) -> int:
    """Return a file's uncompressed size, counting no further than just past `enough`."""
    if not (_is_gzipped(path) and path.is_file()):
        return path.stat().st_size
    with gzip.open(path) as file:
        while file.tell() <= enough and file.read(2**18):
            pass
        return file.tell()


def require_size(path: object, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path} holds more than the {MAX_BYTES / 1e9:g} GB supported")


def require_cells(path: object, cells: int) -> None:
    """Limit the cells to what a CSV of `MAX_BYTES` could hold: other formats can pack in more."""
    if cells > MAX_BYTES // 2:
        raise UserError(f"{path} holds more than the {MAX_BYTES // 2:,} cells supported")


def require_width(where: object, columns: int, most: int = MAX_COLUMNS) -> None:
    if columns > most:
        raise UserError(f"{where}: there are more than the {most:,} columns supported")


def next_line(file: IO[str]) -> str:
    """Read a line, cut off just past `MAX_LINE` characters."""
    return file.readline(MAX_LINE + 1)


def lines_of(path: Path, file: IO[str], start: str = "") -> Iterator[str]:
    """Yield a file's lines within the size limits. `start` is a line that was read already."""
    size, line = 0, start or next_line(file)
    while line:
        if len(line) > MAX_LINE:
            raise UserError(f"{path} has a line of more than {MAX_LINE:,} characters")
        if (size := size + len(line)) > MAX_BYTES:  # A pipe's size is not known beforehand.
            require_size(path, size)
        yield line
        line = file.readline(MAX_LINE + 1)
