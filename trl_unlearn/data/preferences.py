"""Reads a file of preferences between texts, or between rows of features."""

import logging
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import parse_user
from trl_unlearn.core.preferences import Exchange, Preferences
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.arrays import array_names, as_features, is_npz, read_arrays
from trl_unlearn.data.exchanges import make_pair
from trl_unlearn.data.id_columns import no_such_column, require_no_hidden_ids, with_no_hidden_ids
from trl_unlearn.data.ids import check_ids
from trl_unlearn.data.tables import Row, column_name
from trl_unlearn.data.vote_columns import RANKED, SIDES, VoteColumns

logger = logging.getLogger(__name__)

KEY = "data.user_column"
OTHER_PROMPTS = ("question", "instruction", "input", "query", "context", "system", "tools")
NAME_THEM = (
    "(name the file's own with data.columns.chosen=NAME data.columns.rejected=NAME, or "
    "data.columns.response_a=NAME data.columns.response_b=NAME data.columns.winner=NAME, and any "
    "data.columns.prompt=NAME)"
)


class _Ids(NamedTuple):
    column: str | None
    is_needed: bool
    is_sought: bool


def read_preferences(
    path: TableSource,
    *,
    texts: bool,
    columns: VoteColumns | None = None,
    user_column: str | None = "user_id",
    needs_users: bool = False,
    seeks_users: bool = False,
    precise: bool = False,
) -> Preferences:
    """Read votes. Without the user column, each row counts as a user, numbered from 0.

    `needs_users` refuses such a file. `seeks_users` refuses it if another column seems to hold ids.
    Features are float32, unless they are `precise` and the file's type is wider.
    """
    require_kind(path, texts)
    ids = _Ids(user_column and column_name(user_column), needs_users, seeks_users)
    columns = columns or VoteColumns()
    preferences = (
        _read_texts(path, ids, columns) if texts else _read_features(path, ids, columns, precise)
    )
    if not len(preferences):
        raise UserError(f"{path} has no pair with a winner and two different responses")
    if preferences.is_named:
        check_ids(path, set(preferences.owners))
    return preferences


def require_kind(path: TableSource, texts: bool) -> None:
    if texts and is_npz(path):
        raise UserError(f"{path} holds features, and this is a text model: see reward_sparse")
    if not texts and not is_npz(path):
        raise UserError(f"{path} is not an NPZ of features; for texts, see reward_text")


def warn_of_unread_prompts(path: TableSource, row: Row) -> None:
    if unread := [name for name in OTHER_PROMPTS if name in row.cells]:
        logger.warning(
            "%s: %s is not read; the model sees only the response and `prompt`, or the column in "
            "data.columns.prompt",
            path,
            ", ".join(unread),
        )


def _has_a_pair(columns: Collection[str]) -> bool:
    return set(RANKED) <= set(columns) or {*SIDES, "winner"} <= set(columns)


def _ranked_winner(row: Row, columns: VoteColumns) -> str:
    """Return "a" for a chosen/rejected row, unless a leftover `winner` column says "tie"."""
    winner = columns.side(row.cells["winner"]) if "winner" in row.cells else None
    if winner == "b" and not set(SIDES) <= set(row.cells):
        raise UserError(f"{row.where}, column 'winner': b contradicts `chosen`; drop one of them")
    return "tie" if winner == "tie" else "a"


def _read_vote(row: Row, columns: VoteColumns) -> tuple[Exchange, Exchange] | None:
    """Return the chosen exchange and the rejected one, or None for a tie."""
    has_sides = "winner" in row.cells and not set(RANKED) & set(row.cells)
    first, second = (columns.content(row, name) for name in (SIDES if has_sides else RANKED))
    winner = columns.winner(row) if has_sides else _ranked_winner(row, columns)
    if winner == "tie":
        return None
    return make_pair(columns.prompt(row), *((first, second) if winner == "a" else (second, first)))


def _read_texts(path: TableSource, ids: _Ids, columns: VoteColumns) -> Preferences:
    wanted = f"chosen and rejected, or response_a, response_b and winner {NAME_THEM}"
    places: dict[Exchange, int] = {}
    pairs, users, has_users, labels = [], [], False, set[str]()
    noted: dict[str, list[str]] = {"ties": [], "equal_pairs": [], "empty_replies": []}
    rows = (row for row in columns.rows(path, _has_a_pair, wanted) if not row.is_empty)
    key = KEY if ids.is_sought else None
    for number, row in enumerate(with_no_hidden_ids(path, rows, ids.column, key, ["id"])):
        if number == 0:
            warn_of_unread_prompts(path, row)
            if not (has_users := ids.column in row.cells) and ids.is_needed:
                raise no_such_column(path, ids.column, KEY, row.cells)
        if ids.column in row.cells and not has_users:
            raise UserError(f"{row.where}, column {ids.column!r}: the first row lacks it")
        # Many published sets number their votes in `id`. One that recurs is more likely a voter's.
        if key and ids.column and not has_users and row.cells.get("id") not in (None, ""):
            if (label := str(row.cells["id"])) in labels:
                require_no_hidden_ids(path, {"id": label}, key)
            labels.add(label)
        user = row.read(str(ids.column), parse_user) if has_users else str(number)
        if (vote := _read_vote(row, columns)) is None:
            noted["ties"].append(user)
        elif vote[0] == vote[1]:
            noted["equal_pairs"].append(user)
        else:
            noted["empty_replies"] += [user for each in vote if not each.reply_text.strip()]
            pairs.append([places.setdefault(each, len(places)) for each in vote])
            users.append(user)
    chosen, rejected = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    return Preferences(list(places), chosen, rejected, users, noted, has_users)


def _read_features(
    path: TableSource, ids: _Ids, columns: VoteColumns, precise: bool
) -> Preferences:
    read_arrays(path, set())  # Refuses a file that is no NPZ.
    own = columns.standard(names := array_names(path))
    if not set(RANKED) <= set(own):
        raise UserError(
            f"{path} needs the arrays chosen and rejected, each [n, d]; it has "
            f"{', '.join(names):.300}. Name its own with data.columns.chosen=NAME "
            "data.columns.rejected=NAME"
        )
    sides = [own[key] for key in RANKED]
    arrays = read_arrays(path, {*sides, *filter(None, [ids.column])})
    first, second = (
        as_features(arrays.pop(name), f"{path}, {name}", precise=precise) for name in sides
    )
    if first.shape != second.shape:
        raise UserError(
            f"{path}: chosen is {list(first.shape)} and rejected is {list(second.shape)}"
        )
    if not (has_users := ids.column in arrays):
        if ids.is_sought:
            header = Row(str(path), dict.fromkeys(names))
            next(with_no_hidden_ids(path, [header], ids.column, KEY))
        if ids.is_needed:
            raise no_such_column(path, ids.column, KEY, names)
    column = str(ids.column)
    cells = arrays[column] if has_users else np.arange(len(first))
    if cells.shape != (len(first),):
        raise UserError(f"{path}: {column} should be [{len(first)}], not {list(cells.shape)}")
    users = [
        Row(f"{path}, row {number} (from 0)", {column: each}).read(column, parse_user)
        for number, each in enumerate(cells.tolist())
    ]
    differs = (first != second).any(1)
    kept, equal = np.flatnonzero(differs), np.flatnonzero(~differs)
    # Interleave chosen and rejected, which is the order that `Preferences.only` gives.
    items = np.empty((2 * len(kept), first.shape[1]), np.result_type(first, second))
    items[0::2], items[1::2] = first[kept], second[kept]
    chosen, noted = 2 * np.arange(len(kept)), {"equal_pairs": [users[row] for row in equal]}
    return Preferences(items, chosen, chosen + 1, [users[row] for row in kept], noted, has_users)
