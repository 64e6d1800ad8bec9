"""Reads a file of responses to be scored, keeping every row in order."""

from collections.abc import Collection

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.preferences import Exchange
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.arrays import as_features, read_arrays
from trl_unlearn.data.exchanges import make_exchange, make_pair, parse_content
from trl_unlearn.data.preferences import (
    RANKED,
    SIDES,
    read_prompt,
    require_kind,
    warn_of_unread_prompts,
)
from trl_unlearn.data.tables import read_table

TEXT_COLUMNS = (RANKED, SIDES, ("response",), ("completion",), ("text",), ("messages",))
# numpy names an array `arr_0` when it is saved without a name.
FEATURE_ARRAYS = (RANKED, ("features",), ("arr_0",))


def _first_found(choices: tuple[tuple[str, ...], ...], names: Collection[str]) -> tuple[str, ...]:
    return next((each for each in choices if set(each) <= set(names)), ())


def read_responses(
    path: TableSource, *, texts: bool
) -> dict[str, list[Exchange]] | dict[str, Array]:
    """Return the file's one column of responses, or the two columns of its pairs, by name."""
    require_kind(path, texts)
    return _read_texts(path) if texts else _read_features(path)


def _read_texts(path: TableSource) -> dict[str, list[Exchange]]:
    wanted = ", or ".join(" and ".join(each) for each in TEXT_COLUMNS)
    columns: dict[str, list[Exchange]] = {}
    for row in read_table(path, lambda names: bool(_first_found(TEXT_COLUMNS, names)), wanted):
        if not columns:
            warn_of_unread_prompts(path, row)
            columns = {name: [] for name in _first_found(TEXT_COLUMNS, row.cells)}
        prompt, contents = read_prompt(row), [row.read(name, parse_content) for name in columns]
        is_pair = len(contents) == 2
        exchanges = make_pair(prompt, *contents) if is_pair else [make_exchange(prompt, *contents)]
        for column, exchange in zip(columns.values(), exchanges, strict=True):
            column.append(exchange)
    return columns


def _read_features(path: TableSource) -> dict[str, Array]:
    arrays = read_arrays(path, {"arr_1", *(name for each in FEATURE_ARRAYS for name in each)})
    if not (names := _first_found(FEATURE_ARRAYS, arrays)) or "arr_1" in arrays:
        raise UserError(f"{path} needs the array features, or chosen and rejected, each [n, d]")
    columns = {name: as_features(arrays[name], f"{path}, {name}", precise=True) for name in names}
    if len({each.shape for each in columns.values()}) > 1:
        raise UserError(f"{path}: chosen and rejected have different shapes")
    return columns
