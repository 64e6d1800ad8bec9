"""Atomic file writes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Windows replaces neither a folder, nor a file that is mapped into memory.
CAN_REPLACE_ANYTHING = os.name == "posix"


def staging_folder(path: Path) -> Path:
    """Return the temporary folder for `path`. The fixed name lets a retry clear a crash's files."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, then sync it and move it atomically to `path`."""
    staging = staging_folder(path)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        staged = staging / path.name
        yield staged
        for written in filter(Path.is_file, [staged, *staged.rglob("*")]):
            flush_to_disk(written)
        if not CAN_REPLACE_ANYTHING and staged.is_dir() and path.is_dir():
            path.rmdir()  # Only if it is empty, as elsewhere.
        staged.replace(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def flush_folder(path: Path) -> None:
    """Sync a folder's entries to disk. Does nothing on Windows, which has no such call."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as staged:
        staged.write_text(text, encoding="utf-8")
