"""Writes that happen whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def staging_folder(path: Path) -> Path:
    """Where `path` is written first. The name is fixed, so the next write clears a dead one's."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path for a file or folder, which takes the place of `path` once it is on the disk."""
    staging = staging_folder(path)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        staged = staging / path.name
        yield staged
        for written in filter(Path.is_file, [staged, *staged.rglob("*")]):
            flush_to_disk(written)
        staged.replace(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def flush_folder(path: Path) -> None:
    """Put the names in a folder on the disk. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as staged:
        staged.write_text(text, encoding="utf-8")
