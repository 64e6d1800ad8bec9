"""Opens a user's file, plain or gzipped, within the limits on its size."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from trl_unlearn.core.errors import UserError

MAX_BYTES = 8 * 10**9
MAX_LINE = 10**8
MAX_COLUMNS = 500_000


@contextmanager
def opened(path: Path, mode: str = "rt", newline: str | None = None) -> Iterator[IO[Any]]:
    """A fault in reading the file becomes a message."""
    opener: Any = gzip.open if _is_gzipped(path) else open
    encoding = "utf-8-sig" if mode == "rt" else None
    try:
        require_size(path, size_of(path, MAX_BYTES))
        with opener(path, mode, encoding=encoding, newline=newline) as file:
            yield file
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.end]
        raise UserError(f"{path} is not UTF-8 text, at {near!r}: save it as that") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {cause}") from error


def _is_gzipped(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


def size_of(path: Path, enough: int) -> int:
    """Unpacked, and counted no further than `enough`. That is far quicker than reading rows."""
    if not (_is_gzipped(path) and path.is_file()):
        return path.stat().st_size
    with gzip.open(path) as file:
        while file.tell() <= enough and file.read(2**18):
            pass
        return file.tell()


def require_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path} holds more than the {MAX_BYTES / 1e9:g} GB supported")


def require_cells(path: object, cells: int) -> None:
    """Equal or absent cells may take no room in a file, so each counts as in the tersest CSV."""
    if cells > MAX_BYTES // 2:
        raise UserError(f"{path} holds more than the {MAX_BYTES // 2:,} cells supported")


def require_width(where: object, columns: int, most: int = MAX_COLUMNS) -> None:
    if columns > most:
        raise UserError(f"{where}: there are more than the {most:,} columns supported")


def next_line(file: IO[str]) -> str:
    """Cut off just past the limit."""
    return file.readline(MAX_LINE + 1)


def lines_of(path: Path, file: IO[str], start: str = "") -> Iterator[str]:
    """`start` is a line that has been read already."""
    size, line = 0, start or next_line(file)
    while line:
        if len(line) > MAX_LINE:
            raise UserError(f"{path} has a line of more than {MAX_LINE:,} characters")
        require_size(path, size := size + len(line))  # A pipe's is not known beforehand.
        yield line
        line = next_line(file)
