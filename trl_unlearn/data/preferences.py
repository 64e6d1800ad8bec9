"""Reads a file of preferences between texts, or between rows of features."""

import itertools
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import Admits, parse_user
from trl_unlearn.core.preferences import Exchange, Preferences
from trl_unlearn.data.arrays import as_features, is_npz, read_arrays
from trl_unlearn.data.exchanges import Content, make_pair, parse_content
from trl_unlearn.data.ids import check_ids, warn_of_near_miss
from trl_unlearn.data.tables import Row, column_name, read_table

logger = logging.getLogger(__name__)

OTHER_PROMPTS = ("question", "instruction", "input", "query", "context", "system")
RANKED, SIDES = ("chosen", "rejected"), ("response_a", "response_b")
WINNERS = {
    **{prefix + side: side for prefix in ("", "model_", "response_") for side in "ab"},
    **dict.fromkeys(("tie", "tie_(bothbad)", "both_bad", "both", "neither", "equal", "draw")),
}


def read_preferences(
    path: Path,
    *,
    texts: bool,
    user_column: str = "user_id",
    needs_users: bool = False,
    admits: Admits = lambda _user: True,
) -> Preferences:
    """Without the user column, each row is a person of its own, named by its number from 0."""
    require_kind(path, texts)
    read = _read_texts if texts else _read_features
    preferences = read(path, column_name(user_column), needs_users, admits)
    if not len(preferences):
        raise UserError(f"{path} has no pair with a winner and two different responses")
    check_ids(path, set(preferences.users))
    return preferences


def require_kind(path: Path, texts: bool) -> None:
    if texts and is_npz(path):
        raise UserError(f"{path} holds features, and this is a text model: see reward_sparse")
    if not texts and not is_npz(path):
        raise UserError(f"{path} is not an NPZ of features; for texts, see reward_text")


def read_prompt(row: Row) -> Content | None:
    return None if row.cells.get("prompt") is None else row.read("prompt", parse_content)


def warn_of_unread_prompts(path: Path, row: Row) -> None:
    if unread := [name for name in OTHER_PROMPTS if name in row.cells]:
        logger.warning(
            "%s: %s is not read; the model sees only `prompt` and the response",
            path,
            ", ".join(unread),
        )


def _parse_winner(value: Any) -> str | None:
    if column_name(value) not in WINNERS:
        raise ValueError(f"it should be a, b or tie, not {value!r:.40}")
    return WINNERS[column_name(value)]


def _has_a_pair(columns: Collection[str]) -> bool:
    return set(RANKED) <= set(columns) or {*SIDES, "winner"} <= set(columns)


def _ranked_winner(row: Row) -> str | None:
    """A `winner` may be left over from the sides that `chosen` was made from."""
    winner = WINNERS.get(column_name(row.cells.get("winner")), "a")
    if winner == "b" and not set(SIDES) <= set(row.cells):
        raise UserError(f"{row.where}, column 'winner': b contradicts `chosen`; drop one of them")
    return winner and "a"


def _read_vote(row: Row) -> tuple[Exchange, Exchange] | None:
    """The chosen exchange and the rejected one, or None for a tie."""
    has_sides = "winner" in row.cells and not set(RANKED) & set(row.cells)
    first, second = (row.read(name, parse_content) for name in (SIDES if has_sides else RANKED))
    winner = row.read("winner", _parse_winner) if has_sides else _ranked_winner(row)
    if winner is None:
        return None
    return make_pair(read_prompt(row), *((first, second) if winner == "a" else (second, first)))


def _no_users(path: Path, column: str, found: str) -> UserError:
    return UserError(
        f"{path} has no {column!r} to say who gave each vote: set data.user_column{found}"
    )


def _read_texts(path: Path, user_column: str, needs_users: bool, admits: Admits) -> Preferences:
    wanted = "chosen and rejected, or response_a, response_b and winner"
    places: dict[Exchange, int] = {}
    pairs, users, has_users = [], [], False
    counts = dict.fromkeys(("ties", "equal_pairs", "empty_replies"), 0)
    rows = (row for row in read_table(path, _has_a_pair, wanted) if not row.is_empty)
    for number, row in enumerate(rows):
        if number == 0:
            warn_of_unread_prompts(path, row)
        if number == 0 and not (has_users := user_column in row.cells):
            if needs_users:
                raise _no_users(path, user_column, f" to one of {', '.join(row.cells)}")
            warn_of_near_miss(path, user_column, row.cells)
        if user_column in row.cells and not has_users:
            raise UserError(f"{row.where}, column {user_column!r}: the first row lacks it")
        user = row.read(user_column, parse_user) if has_users else str(number)
        if not admits(user):
            continue
        if (vote := _read_vote(row)) is None:
            counts["ties"] += 1
        elif vote[0] == vote[1]:
            counts["equal_pairs"] += 1
        else:
            counts["empty_replies"] += sum(not each.reply_text.strip() for each in vote)
            pairs.append([places.setdefault(each, len(places)) for each in vote])
            users.append(user)
    chosen, rejected = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    return Preferences(list(places), chosen, rejected, users, counts, has_users)


def _read_features(path: Path, user_column: str, needs_users: bool, admits: Admits) -> Preferences:
    arrays = read_arrays(path, {*RANKED, user_column})
    if not set(RANKED) <= set(arrays):
        raise UserError(f"{path} needs the arrays chosen and rejected, each [n, d]")
    first, second = (as_features(arrays.pop(name), f"{path}, {name}") for name in RANKED)
    if first.shape != second.shape:
        raise UserError(
            f"{path}: chosen is {list(first.shape)} and rejected is {list(second.shape)}"
        )
    if needs_users and user_column not in arrays:
        raise _no_users(path, user_column, "")
    ids = arrays.get(user_column, np.arange(len(first)))
    if ids.shape != (len(first),):
        raise UserError(f"{path}: {user_column} should be [{len(first)}], not {list(ids.shape)}")
    users = [
        Row(f"{path}, row {number} (from 0)", {user_column: each}).read(user_column, parse_user)
        for number, each in enumerate(ids.tolist())
    ]
    if not (stays := np.array([admits(user) for user in users], bool)).all():
        first, second, users = first[stays], second[stays], list(itertools.compress(users, stays))
    kept = np.flatnonzero((first != second).any(1))
    counts = {"equal_pairs": len(first) - len(kept)}
    items = np.concatenate([first, second])
    users = [users[row] for row in kept]
    return Preferences(items, kept, kept + len(first), users, counts, user_column in arrays)
