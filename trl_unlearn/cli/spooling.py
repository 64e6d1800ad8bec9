"""Prints columns that come in chunks, in bounded memory, and only once all of them have come.

So a bad row late in a file leaves no partial result. What waits is in temporary files that have no
name, and so are gone when the process ends.
"""

import json
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from trl_unlearn.core.text import csv_text

IN_MEMORY = 2**20

Chunks = Iterable[Mapping[str, Sequence[Any]]]


def print_csv(chunks: Chunks) -> None:
    with _spool() as spool:
        for number, chunk in enumerate(chunks):
            spool.write(csv_text(chunk).partition("\n")[2] if number else csv_text(chunk))
        _print(spool)


def print_json(chunks: Chunks) -> None:
    """Print one object, with a list for each column."""
    with ExitStack() as cleanup:
        spools: dict[str, IO[str]] = {}
        for chunk in chunks:
            for name, values in chunk.items():
                if name not in spools:
                    spools[name] = cleanup.enter_context(_spool())
                if values:
                    spools[name].write(", " * bool(spools[name].tell()) + json.dumps(values)[1:-1])
        print("{", end="")
        for number, (name, spool) in enumerate(spools.items()):
            print(f"{',' * bool(number)}\n  {json.dumps(name)}: [", end="")
            _print(spool)
            print("]", end="")
        print("\n}")


def _spool() -> IO[str]:
    return SpooledTemporaryFile(IN_MEMORY, "w+", encoding="utf-8", newline="")


def _print(spool: IO[str]) -> None:
    spool.seek(0)
    shutil.copyfileobj(spool, sys.stdout)
