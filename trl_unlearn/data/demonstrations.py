"""Reads a mentor's demonstrations: a table of observations and actions."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterator

import numpy as np

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.log_keys import LogKeys
from trl_unlearn.core.people import NOBODY, UserFilter, parse_user
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data import steps
from trl_unlearn.data.action_columns import action_columns
from trl_unlearn.data.log_columns import find_columns, header_names, how_to_name
from trl_unlearn.data.log_owners import LogOwners
from trl_unlearn.data.log_schema import action_indices
from trl_unlearn.data.named_reader import Expected, NamedReader
from trl_unlearn.data.numbers import as_number
from trl_unlearn.data.tables import Row, column_name

logger = logging.getLogger(__name__)

UNNAMED = LogKeys("mentor")


def count_demonstrations(
    path: TableSource, user_column: str | None, keys: LogKeys = UNNAMED
) -> Counter[str]:
    """Count each user's rows. The count is empty if the file has no user column."""
    column = user_column and column_name(user_column)
    first, rows = _open(path, keys, column, None)
    has_users = column in first.cells
    return Counter(row.read(str(column), parse_user) for row in (rows if has_users else ()))


def _open(
    path: TableSource, keys: LogKeys, user_column: str | None, codecs: Codecs | None
) -> tuple[Row, Iterator[Row]]:
    known, wanted = header_names(keys, user_column), how_to_name(keys, ["action"])
    first, rows = steps.open_rows(path, known, wanted, codecs)
    return first, steps.without_late_columns(path, first, rows, [user_column])


def read_demonstrations(
    path: TableSource,
    codecs: Codecs,
    user_column: str | None,
    needs_users: bool,
    user_filter: UserFilter,
    seeks_users: bool = True,
    keys: LogKeys = UNNAMED,
) -> Log:
    """Read the demonstrations of the users who pass the filter. A log of episodes works too.

    Without the user column, the rows belong to no one, which `needs_users` refuses. With
    `seeks_users`, a file that seems to have ids in another column is refused.
    """
    user_column = user_column and column_name(user_column)
    first, rows = _open(path, keys, user_column, codecs)
    owners = LogOwners(path, first, keys.section, user_column, user_filter, is_quiet=True)
    rows = owners.checked(rows, needs_users, seeks_users)
    is_numbered = "obs_0" in first.cells and as_number(first.cells.get("action")) is not None
    if keys.names_columns or not (is_numbered and codecs.actions.is_discrete):
        entries = action_columns(path, first, keys, codecs)
        columns = find_columns(path, first, keys, ["action"], user_column, entries=entries)
        roles = {} if columns.entries else {"action": columns.roles["action"]}
        expected = Expected.of(codecs, None, None)
        reader = NamedReader(path, first, keys, columns._replace(roles=roles), expected)
        return _from_named_rows(path, reader, rows, owners, codecs)
    seen, lowest = steps.numbered(path, first, "obs"), codecs.actions.lowest
    numbers, places = steps.Numbers([*seen, "action"], codecs.observations, path.format), array("q")
    for row in rows:
        if (place := owners.place(row, "", ends=False)) is not None:
            places.append(place if owners.has_users else NOBODY)
            steps.require_action(row, numbers.add(row)[-1], lowest, codecs.actions.count)
    table = numbers.table()
    owners.finish(())
    shown = {
        "observation": steps.encode(path, table[:, :-1], codecs.observations, "obs"),
        "action": table[:, -1].astype(np.int64) - lowest,
        "user": np.array(places),
    }
    return Log(owners.users if owners.has_users else [], shown, owners.has_users)


def _from_named_rows(
    path: TableSource, reader: NamedReader, rows: Iterator[Row], owners: LogOwners, codecs: Codecs
) -> Log:
    log = reader.read(rows, owners)
    logger.warning("%s", reader.describe(log, has_steps=False))
    if not (is_shown := log.has_action()).any():
        raise UserError(f"{path} has no row with an action")
    if blank := len(log) - is_shown.sum():
        logger.warning("%s: rows without an action are left out: %s", path, f"{blank:,}")
    cells = np.column_stack([*log.cells().values()])[is_shown]
    shown = {
        "observation": steps.encode(path, cells, codecs.observations, "feature"),
        "action": action_indices(log.actions or (), log.steps["action"][is_shown]),
        "user": log.steps["user"][is_shown],
    }
    return Log(log.users, shown, log.is_named)
