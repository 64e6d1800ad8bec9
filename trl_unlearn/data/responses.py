"""Reads a file of responses to be scored, keeping every row in order."""

import itertools
from collections.abc import Collection, Iterator, Mapping

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.preferences import Exchange
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.arrays import array_names, as_features, read_arrays
from trl_unlearn.data.exchanges import make_exchange, make_pair
from trl_unlearn.data.preferences import (
    require_kind,
    warn_of_unread_prompts,
)
from trl_unlearn.data.tables import Row
from trl_unlearn.data.vote_columns import RANKED, SIDES, VoteColumns

TEXTS_PER_CHUNK = 4096
TEXT_COLUMNS = (RANKED, SIDES, ("response",), ("completion",), ("text",), ("messages",))
# numpy names an array `arr_0` when it is saved without a name.
FEATURE_ARRAYS = (RANKED, ("features",), ("arr_0",))


def _first_found(choices: tuple[tuple[str, ...], ...], names: Collection[str]) -> tuple[str, ...]:
    return next((each for each in choices if set(each) <= set(names)), ())


def response_chunks(
    path: TableSource, *, texts: bool, columns: VoteColumns | None = None
) -> Iterator[Mapping[str, list[Exchange] | Array]]:
    """Yield the file's one column of responses, or the two columns of its pairs, by name.

    Texts come a bounded number of rows at a time. An NPZ is read whole.
    """
    require_kind(path, texts)
    columns = columns or VoteColumns()
    if not texts:
        yield _read_features(path, columns)
        return
    wanted = ", or ".join(" and ".join(each) for each in TEXT_COLUMNS)
    rows = columns.rows(path, lambda names: bool(_first_found(TEXT_COLUMNS, names)), wanted)
    warn_of_unread_prompts(path, first := next(rows))
    names = _first_found(TEXT_COLUMNS, first.cells)
    exchanges = (_exchanges(row, names, columns) for row in itertools.chain([first], rows))
    while chunk := list(itertools.islice(exchanges, TEXTS_PER_CHUNK)):
        yield {name: [each[at] for each in chunk] for at, name in enumerate(names)}


def _exchanges(row: Row, names: tuple[str, ...], columns: VoteColumns) -> tuple[Exchange, ...]:
    prompt, contents = columns.prompt(row), [columns.content(row, name) for name in names]
    return make_pair(prompt, *contents) if len(names) == 2 else (make_exchange(prompt, *contents),)


def _read_features(path: TableSource, columns: VoteColumns) -> dict[str, Array]:
    read_arrays(path, set())  # Refuses a file that is no NPZ.
    own = columns.standard(array_names(path))
    if not (names := _first_found(FEATURE_ARRAYS, own)) or "arr_1" in own:
        raise UserError(f"{path} needs the array features, or chosen and rejected, each [n, d]")
    arrays = read_arrays(path, {own[name] for name in names})
    found = {
        name: as_features(arrays.pop(own[name]), f"{path}, {own[name]}", precise=True)
        for name in names
    }
    if len({each.shape for each in found.values()}) > 1:
        raise UserError(f"{path}: chosen and rejected have different shapes")
    return found
