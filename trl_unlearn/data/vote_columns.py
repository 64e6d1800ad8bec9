"""Maps a preference file's own column names and winners to the standard ones."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.table import fold
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.exchanges import Content, parse_content
from trl_unlearn.data.numbers import as_number
from trl_unlearn.data.tables import Row, column_name, read_table

RANKED, SIDES = ("chosen", "rejected"), ("response_a", "response_b")
WINNERS = {
    **{prefix + side: side for prefix in ("", "model_", "response_") for side in "ab"},
    **dict.fromkeys(
        ("tie", "tie_(bothbad)", "both_bad", "both", "neither", "equal", "draw"), "tie"
    ),
}


def _mark(value: Any) -> str:
    """Normalise a winner, so that 1, 1.0 and true are the same, as are `Model A` and `model_a`."""
    number = as_number(value)
    return column_name(fold(str(value))) if number is None else fold(number)


@dataclass(frozen=True)
class VoteColumns:
    """A file's own `names` by their standard ones, and its values for the `winners` a, b and tie.

    The training file must have each of those columns. Any other may use the standard name instead.
    """

    names: Mapping[str, str] = field(default_factory=dict)
    winners: Mapping[str, Collection[Any]] = field(default_factory=dict)
    is_training: bool = False
    has_tool_calls: bool = True

    @functools.cached_property
    def _own(self) -> dict[str, str]:
        return {key: column_name(name) for key, name in self.names.items()}

    @functools.cached_property
    def _sides(self) -> dict[str, str]:
        own: dict[str, str] = {}
        for side, values in self.winners.items():
            for value in values:
                if (other := own.setdefault(_mark(value), side)) != side:
                    raise UserError(f"data.winners.{other} and .{side} both have {value!r:.40}")
        return WINNERS | own

    def side(self, value: Any) -> str | None:
        """Return a, b or tie, or None for a value that says none of them."""
        return self._sides.get(_mark(value))

    def winner(self, row: Row) -> str:
        def parse(value: Any) -> str:
            if (side := self.side(value)) is None:
                raise ValueError(
                    f"it should be a, b or tie, not {value!r:.40}; say what the file's own values "
                    "mean with data.winners.a=VALUE data.winners.b=VALUE data.winners.tie=VALUE"
                )
            return side

        return row.read("winner", parse)

    def content(self, row: Row, column: str) -> Content:
        found = row.read(column, parse_content)
        if self.has_tool_calls or isinstance(found, str):
            return found
        return tuple(message[:2] for message in found)

    def prompt(self, row: Row) -> Content | None:
        return None if row.cells.get("prompt") is None else self.content(row, "prompt")

    def standard(self, columns: Collection[str]) -> dict[str, str]:
        """Map the standard name of each of a file's columns to its own. Others keep theirs."""
        found = {key: name for key, name in self._own.items() if name in columns}
        hidden = {*found.values(), *(self._own if self.is_training else found)}
        if found.keys() & {*SIDES, "winner"} and not self._own.keys() & RANKED:
            hidden.update(RANKED)
        return {name: name for name in columns if name not in hidden} | found

    def rows(
        self, path: TableSource, has_columns: Callable[[Collection[str]], bool], wanted: str
    ) -> Iterator[Row]:
        """Yield a file's rows under the standard names. The arguments are `read_table`'s."""
        if self.names:
            own = ", ".join(f"data.columns.{key}={name}" for key, name in self.names.items())
            wanted += f", and the run has {own:.300}"
        rows = read_table(path, lambda names: has_columns(self.standard(names)), wanted)
        return self._renamed(path, rows) if self.names else rows

    def _renamed(self, path: TableSource, rows: Iterator[Row]) -> Iterator[Row]:
        # A JSON row may omit its prompt, so the first rows are searched for it.
        first = list(itertools.islice(rows, 1000))
        spellings = {name: row.spelling(name) for row in first for name in row.cells}
        for key in self._own if self.is_training else self._own.keys() & {"prompt"}:
            if key not in self.standard(spellings):
                raise UserError(
                    f"{path} has no column {self.names[key]!r}, which data.columns.{key} names; "
                    f"it has {', '.join(spellings.values()):.300}"
                )
        for row in itertools.chain(first, rows):
            names = self.standard(row.cells)
            yield replace(
                row,
                cells={key: row.cells[name] for key, name in names.items()},
                spellings={
                    **self.names,
                    **{key: row.spelling(name) for key, name in names.items()},
                },
            )
