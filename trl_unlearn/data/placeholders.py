"""Names the cells of a log that look like placeholders for lost readings, such as -9999."""

import logging
import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import UserFilter
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.tables import Row
from trl_unlearn.ops.scaling import usual_range

logger = logging.getLogger(__name__)

NINES = re.compile(r"-?9{3,}(\.9+)?")
# A run of nines is an outlier if it lies this many widths beyond the column's other values.
NINES_GAP = 2
NAMED_VALUES, NAMED_ROWS = 6, 3

Place = Callable[[int], str]


class Places:
    """Where in its file each row is, as in "line 7", kept in two arrays."""

    def __init__(self, path: TableSource) -> None:
        self._prefix, self._text, self._ends = f"{path}, ", bytearray(), array("q", [0])

    def add(self, row: Row) -> None:
        self._text += row.where.removeprefix(self._prefix).encode(errors="surrogatepass")
        self._ends.append(len(self._text))

    def __getitem__(self, row: int) -> str:
        return self._text[self._ends[row] : self._ends[row + 1]].decode(errors="surrogatepass")

    def of(self, rows: Array) -> Place:
        """Return the places of some of the rows, by their index among those."""
        return lambda at: self[rows[at]]


class Measured(NamedTuple):
    """A column's numbers, and the `key` and any `entry` under which a `Log` has earlier ones."""

    cells: Array
    key: str
    entry: tuple[int, ...] = ()


@dataclass(frozen=True)
class PlaceholderCheck:
    """The check of a file when a run first reads it. What it finds is never stored.

    `setting` is how the user lists lost rewards, with `{}` for the list. Only the people who pass
    `user_filter` are looked at. A batch is judged together with the `earlier` log that it joins.
    """

    setting: str
    user_filter: UserFilter
    earlier: Log | None = None

    def name_observations(
        self, path: TableSource, columns: Mapping[str, Measured], places: Place
    ) -> None:
        """Warn of the outliers in these observation columns. `places` says where each row is."""
        found = {
            name: np.intersect1d(outliers(self._with_earlier(column)), column.cells)
            for name, column in columns.items()
        }
        if cells := _describe(found, {name: each.cells for name, each in columns.items()}, places):
            logger.warning(
                "%s has values far from the rest of their column, as placeholders for lost "
                "readings are: %s",
                path,
                cells,
            )

    def settle_rewards(
        self, path: TableSource, rewards: Array, places: Place, lost: Sequence[float] | None
    ) -> None:
        """Refuse a reward that may be a placeholder, unless the user has said which are `lost`."""
        judged = self._with_earlier(Measured(rewards, "reward"))
        doubtful = np.intersect1d(_nines_among(outliers(judged)), rewards)
        if lost is None and len(doubtful):
            listed = "[" + ",".join(map(_written, doubtful)) + "]"
            raise UserError(
                f"{path} has a reward that may be real or a placeholder for a lost one: "
                f"{_describe({'reward': doubtful}, {'reward': rewards}, places)}. If it is lost, "
                f"give {self.setting.format(listed)}, and those steps are not learned from. If it "
                f"is real, give {self.setting.format('[]')}"
            )
        left_out = np.intersect1d(lost or [], rewards)
        for values, outcome in (
            (left_out, "steps whose reward is lost are not learned from"),
            (np.setdiff1d(doubtful, left_out), "these rewards are taken to be real"),
        ):
            if cells := _describe({"reward": values}, {"reward": rewards}, places):
                logger.warning("%s: %s: %s", path, outcome, cells)

    def _with_earlier(self, column: Measured) -> Array:
        """Return a column's numbers after the earlier log's, without any gaps."""
        cells = column.cells
        if self.earlier is not None and column.key in self.earlier.steps:
            earlier = self.earlier.steps[column.key].T[column.entry]
            cells = cells if earlier.dtype == object else np.concatenate([earlier, cells])
        filled: Array = cells[~np.isnan(cells)]
        return filled


def outliers(column: Array) -> Array:
    """Return a column's distinct outliers. A run of nines needs a smaller gap than other values."""
    values = np.unique(column)
    if len(values) < 2:
        return values[:0]
    low, high = usual_range(column)
    found = values[(values < low) | (values > high)]
    nines = _nines_among(values)
    if len(nines) and len(others := column[~np.isin(column, nines)]):
        low, high = usual_range(others)
        gap = NINES_GAP * (high - low)
        return np.union1d(found, nines[(nines < low - gap) | (nines > high + gap)])
    return found


def _nines_among(values: Array) -> Array:
    whole = np.trunc(np.abs(values.astype(float)))
    candidates: Array = values[whole % 1000 == 999]
    return candidates.compress([bool(NINES.fullmatch(_written(each))) for each in candidates])


def _written(value: np.floating) -> str:
    return np.format_float_positional(value, trim="-")


def _describe(found: Mapping[str, Array], columns: Mapping[str, Array], places: Place) -> str:
    """List the first few values that were `found`, each with its column, count and first rows."""
    cells = [(name, value) for name, values in found.items() for value in values]
    cells.sort(key=lambda cell: not NINES.fullmatch(_written(cell[1])))

    def parts() -> Iterator[str]:
        for name, value in cells[:NAMED_VALUES]:
            rows = np.flatnonzero(columns[name] == value)
            first = "; ".join(
                [*map(places, rows[:NAMED_ROWS]), *["..."] * (len(rows) > NAMED_ROWS)]
            )
            count = f"{len(rows):,} row{'s' * (len(rows) > 1)}"
            yield f"column {name!r} is {_written(value)} in {count} ({first})"
        if (more := len(cells) - NAMED_VALUES) > 0:
            yield f"and {more:,} more values"

    return ", ".join(parts())
