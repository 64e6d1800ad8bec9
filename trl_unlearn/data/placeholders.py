"""Names the cells of a log that look like placeholders for lost readings, such as -9999."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import UserFilter
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.ops.scaling import usual_range

logger = logging.getLogger(__name__)

NINES = re.compile(r"-?9{3,}(\.9+)?")
# A run of nines is an outlier if it lies this many widths beyond the column's other values.
NINES_GAP = 2
NAMED_VALUES, NAMED_ROWS = 6, 3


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
        self, path: TableSource, columns: Mapping[str, Array], places: Array
    ) -> None:
        """Warn of the outliers in these observation columns. `places` says where each row is."""
        found = {}
        for name, column in columns.items():
            prefix, _, at = name.rpartition("_")
            judged = self._with_earlier(column, prefix.replace("obs", "observation"), int(at))
            found[name] = np.intersect1d(outliers(judged), column)
        if cells := _describe(found, columns, places):
            logger.warning(
                "%s has values far from the rest of their column, as placeholders for lost "
                "readings are: %s",
                path,
                cells,
            )

    def settle_rewards(
        self, path: TableSource, rewards: Array, places: Array, lost: Sequence[float] | None
    ) -> None:
        """Refuse a reward that may be a placeholder, unless the user has said which are `lost`."""
        judged = self._with_earlier(rewards, "reward")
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

    def _with_earlier(self, column: Array, name: str, *at: int) -> Array:
        if self.earlier is None:
            return column
        return np.concatenate([self.earlier.steps[name].T[at], column])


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


def _describe(found: Mapping[str, Array], columns: Mapping[str, Array], places: Array) -> str:
    """List the first few values that were `found`, each with its column, count and first rows."""
    cells = [(name, value) for name, values in found.items() for value in values]
    cells.sort(key=lambda cell: not NINES.fullmatch(_written(cell[1])))

    def parts() -> Iterator[str]:
        for name, value in cells[:NAMED_VALUES]:
            rows = places[columns[name] == value]
            first = "; ".join([*rows[:NAMED_ROWS], *["..."] * (len(rows) > NAMED_ROWS)])
            count = f"{len(rows):,} row{'s' * (len(rows) > 1)}"
            yield f"column {name!r} is {_written(value)} in {count} ({first})"
        if (more := len(cells) - NAMED_VALUES) > 0:
            yield f"and {more:,} more values"

    return ", ".join(parts())
