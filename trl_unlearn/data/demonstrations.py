"""Reads a mentor's demonstrations: a table of observations and actions."""

from array import array
from collections import Counter

import numpy as np

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import NOBODY, UserFilter, parse_user
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data import steps
from trl_unlearn.data.id_columns import no_such_column, with_no_hidden_ids
from trl_unlearn.data.ids import check_ids, require_none_passed_over
from trl_unlearn.data.tables import column_name


def count_demonstrations(path: TableSource, user_column: str | None) -> Counter[str]:
    """Count each user's rows. The count is empty if the file has no user column."""
    column = user_column and column_name(user_column)
    first, rows = steps.open_rows(path, ["obs_0", "action"], (), None)
    has_users = column in first.cells
    return Counter(row.read(str(column), parse_user) for row in (rows if has_users else ()))


def read_demonstrations(
    path: TableSource,
    codecs: Codecs,
    user_column: str | None,
    needs_users: bool,
    user_filter: UserFilter,
    seeks_users: bool = True,
) -> Log:
    """Read the demonstrations of the users who pass the filter. A log of episodes works too.

    Without the user column, the rows belong to no one, which `needs_users` refuses. With
    `seeks_users`, a file that seems to have ids in another column is refused.
    """
    user_column, key = user_column and column_name(user_column), "mentor.user_column"
    optional = [] if user_column is None else [user_column]
    first, rows = steps.open_rows(path, ["obs_0", "action"], optional, codecs)
    has_users = user_column in first.cells
    if needs_users and not has_users:
        raise no_such_column(path, user_column, key, first.cells)
    rows = with_no_hidden_ids(path, rows, user_column, key if seeks_users else None)
    numbers = steps.Numbers([*steps.numbered(path, first, "obs"), "action"], codecs.observations)
    places: dict[str, int] = {}
    owners, met = array("q"), set()
    for row in rows:
        if has_users:
            met.add(user := row.read(optional[0], parse_user))
            if user not in places and not user_filter(user):
                continue
            owners.append(places.setdefault(user, len(places)))
        steps.require_action(row, numbers.add(row)[-1], codecs.actions.lowest, codecs.actions.count)
    table = numbers.table()
    check_ids(path, met)
    require_none_passed_over(path, met, user_filter)
    if not len(table):
        raise UserError(f"{path} has no rows but those of excluded people")
    columns = {
        "observation": steps.encode(path, table[:, :-1], codecs.observations, "obs"),
        "action": table[:, -1].astype(np.int64) - codecs.actions.lowest,
        "user": np.array(owners) if has_users else np.full(len(table), NOBODY),
    }
    return Log(list(places), columns, has_users)
