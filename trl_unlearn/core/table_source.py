"""Where a user's table lies, and how it is to be read."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from trl_unlearn.core.errors import UserError

# Stands in a saved config for an object that was passed in Python and has no import path.
FROM_PYTHON = "<from Python>"
MAX_FILES = 100_000


@dataclass(frozen=True)
class TableFormat:
    """What a user has said of how a table was saved, in the keys of a config's `TableKeys`.

    `section` holds those keys, such as `data`, so that a message can name the one to set.
    """

    section: str = "data"
    column_names: list[str] | None = None
    decimal: str | dict[str, str] | None = None
    day_first: bool | dict[str, bool] | None = None


@dataclass(frozen=True)
class TableSource:
    """A table in files, in a data set or in memory. Its `str` names it in messages.

    Each of `paths` is a file, a folder, a glob or a data set's name. Without any, `table` is the
    pandas table, Arrow table or `datasets.Dataset` that was passed as `argument`. `split` is the
    one to take of a data set that has several, if its path names none.
    """

    paths: tuple[str, ...] = ()
    table: Any = field(default=None, compare=False, repr=False)
    argument: str = "data"
    split: str | None = "train"
    format: TableFormat = field(default_factory=TableFormat, compare=False)

    @classmethod
    def of(cls, given: Any, argument: str = "data") -> Self:
        """Wrap a path, a list of paths or a table in memory. Nothing is opened yet."""
        if isinstance(given, cls):
            return given
        if is_in_memory(given):
            return cls(table=given, argument=argument)
        paths = given if isinstance(given, list | tuple) else [given]
        if not 0 < len(paths) <= MAX_FILES or not all(
            isinstance(each, str | os.PathLike) and os.fspath(each) for each in paths
        ):
            raise UserError(
                f"{argument} should be a path, a list of 1 to {MAX_FILES:,} paths or, in Python, "
                f"a pandas table, an Arrow table or a datasets.Dataset; got {given!r:.60}"
            )
        return cls(tuple(map(os.fspath, paths)), argument=argument)

    def with_split(self, split: str | None) -> Self:
        """Return this with another default split. With None, the path has to name one."""
        return replace(self, split=split)

    @property
    def saved(self) -> str | list[str]:
        """What stands for this in a saved config. A table in memory is not written there."""
        return list(self.paths) if len(self.paths) > 1 else (*self.paths, FROM_PYTHON)[0]

    def __str__(self) -> str:
        if not self.paths:
            return f"the table in `{self.argument}`"
        first, more = os.path.expanduser(self.paths[0]), len(self.paths) - 1  # noqa: PTH111
        return f"{first} and {more:,} more" if more else first

    def __fspath__(self) -> str:
        if len(self.paths) != 1:
            raise UserError(f"one file is needed here, not {self}")
        return os.fspath(Path(str(self)))


def is_in_memory(given: Any) -> bool:
    """Return whether this is a data frame, an Arrow table or a data set, without their imports."""
    return any(hasattr(type(given), name) for name in ("columns", "column_names"))
