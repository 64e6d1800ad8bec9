"""Reads a mentor's demonstrations: a table of observations and actions."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from trl_unlearn.core.codecs import ActionCodec, BoxCodec, Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.log_keys import LogKeys
from trl_unlearn.core.people import NOBODY, UserFilter, parse_user
from trl_unlearn.core.table import is_missing
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data import steps
from trl_unlearn.data.log_columns import find_columns, header_names, how_to_name
from trl_unlearn.data.log_owners import LogOwners
from trl_unlearn.data.log_schema import action_indices
from trl_unlearn.data.minari_sets import is_minari
from trl_unlearn.data.named_reader import Expected, NamedReader
from trl_unlearn.data.numbers import as_number
from trl_unlearn.data.tables import Row, column_name

logger = logging.getLogger(__name__)

UNNAMED = LogKeys("mentor")
NUMBERED = "obs_0, obs_1, ... and action_0, action_1, ..."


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
    known, wanted = [*header_names(keys, user_column), "action_0"], how_to_name(keys, ["action"])
    if codecs and not codecs.actions.is_discrete:
        wanted = NUMBERED
        if keys.names_columns or is_minari(path):
            raise UserError(
                f"{path}: demonstrations of continuous actions must be a table with the columns "
                f"{NUMBERED}. Other names, and Minari datasets, are for discrete actions"
            )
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
    if codecs.actions.is_discrete and (keys.names_columns or not is_numbered):
        columns = find_columns(path, first, keys, ["action"], user_column)
        columns = columns._replace(roles={"action": columns.roles["action"]})
        reader = NamedReader(path, first, keys, columns, Expected.of(codecs, None, None))
        return _from_named_rows(path, reader, rows, owners, codecs)
    seen, codec = steps.numbered(path, first, "obs"), codecs.actions
    taken = _action_columns(path, first, codec) if isinstance(codec, BoxCodec) else ["action"]
    numbers = steps.Numbers([*seen, *taken], codecs.observations, path.format)
    places, actions = array("q"), array(codec.dtype.char)
    for row in rows:
        if (place := owners.place(row, "", ends=False)) is not None:
            places.append(place if owners.has_users else NOBODY)
            actions.extend(_encoded_action(row, numbers.add(row)[len(seen) :], codec))
    table = numbers.table()
    owners.finish(())
    shown = {
        "observation": steps.encode(path, table[:, : len(seen)], codecs.observations, "obs"),
        "action": np.array(actions, codec.dtype).reshape(-1, *codec.shape),
        "user": np.array(places),
    }
    return Log(owners.users if owners.has_users else [], shown, owners.has_users)


def _action_columns(path: TableSource, first: Row, codec: BoxCodec) -> list[str]:
    """Return the column of each entry of a continuous action. A lone one may be `action`."""
    columns = steps.numbered(path, first, "action") or ["action"] * ("action" in first.cells)
    if not columns or "obs_0" not in first.cells:
        raise UserError(f"{path} needs the columns {NUMBERED}, since the actions are continuous")
    if len(columns) != len(codec.low):
        raise UserError(
            f"{path} has {len(columns)} action columns, and an action has {len(codec.low)} "
            "entries: name them action_0, action_1, ..."
        )
    return columns


def _encoded_action(row: Row, values: list[float], codec: ActionCodec) -> list[Any]:
    if not isinstance(codec, BoxCodec):
        steps.require_action(row, values[0], codec.lowest, codec.count)
        return [int(values[0]) - codec.lowest]
    try:
        return list(codec.checked(values))
    except ValueError as error:
        raise UserError(f"{row.where}: the action does not fit the space: {error}") from error


def _from_named_rows(
    path: TableSource, reader: NamedReader, rows: Iterator[Row], owners: LogOwners, codecs: Codecs
) -> Log:
    log = reader.read(rows, owners)
    logger.warning("%s", reader.describe(log, has_steps=False))
    if not (is_shown := ~is_missing(log.steps["action"])).any():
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
