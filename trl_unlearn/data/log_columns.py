"""Decides which of a log's columns are its features, its action, its reward and its time."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from trl_unlearn.core.errors import UserError, suggestion
from trl_unlearn.core.log_keys import LogKeys
from trl_unlearn.core.masks import MASK
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.features import UNNAMED
from trl_unlearn.data.steps import numbered
from trl_unlearn.data.tables import Row, column_name

# The columns that are looked for, for each role that was given none.
USUAL = {
    "action": ("action",),
    "reward": ("reward",),
    "time": ("time",),
    "episode": ("episode",),
    "terminated": ("terminated", "done", "terminal"),
    "truncated": ("truncated", "timeout"),
    "propensity": ("propensity",),
}
# An agent that read these would learn from what it cannot know when it acts.
NEVER_FEATURES = ("action", "reward", "terminated", "truncated", "propensity")
MASKS = re.compile(rf"(next_)?{MASK}(_\d+)?")


class LogColumns(NamedTuple):
    """A file's column for each of the `roles` that it has, and its `features` in order.

    `is_listed` is False if the features are just the columns that were left over. A continuous
    action has no role, but a column for each of its `entries`.
    """

    roles: dict[str, str]
    features: list[str]
    is_listed: bool
    entries: Sequence[str] = ()


def candidates(keys: LogKeys, role: str) -> list[str]:
    """Return the names that a role's column may have, the likeliest first."""
    if role in keys.named:
        return [column_name(keys.named[role])]
    return [*(candidates(keys.target, role) if keys.target else ()), *USUAL[role]]


def header_names(keys: LogKeys, user_column: str | None) -> list[str]:
    """Return the names by which a log's header is known, with the action's first."""
    roles = [name for role in USUAL for name in candidates(keys, role)]
    return [
        *roles,
        *map(column_name, [*keys.entries, *(keys.observation or ())]),
        "action_0",
        "obs_0",
        *filter(None, [user_column]),
    ]


def how_to_name(keys: LogKeys, roles: Collection[str]) -> str:
    """Return the end of "it needs the columns ...", with the keys that name them."""
    names = " and ".join(candidates(keys, role)[0] for role in roles)
    settings = " ".join(f"{keys.section}.columns.{role}=NAME" for role in roles)
    return f"{names}, or its own names for them as in {settings}"


def find_columns(
    path: TableSource,
    first: Row,
    keys: LogKeys,
    needed: Collection[str],
    user_column: str | None,
    expected: Sequence[str] | None = None,
    entries: Sequence[str] = (),
) -> LogColumns:
    """Match the keys to a file's columns. `expected` are the features of a log that it joins.

    `entries` are the columns of a continuous action.
    """
    has = f"it has {', '.join(filter(None, first.cells)):.600}"
    found = {
        role: [each for each in candidates(keys, role) if each in first.cells] for role in USUAL
    }
    given = {column_name(name) for name in (*keys.named.values(), *(keys.observation or ()))}
    given |= {*map(column_name, keys.ignore)}
    roles = {
        role: names[0]
        for role, names in found.items()
        if names and (role in keys.named or names[0] not in given)
    }
    if entries:
        roles.pop("action", None)
        needed = [role for role in needed if role != "action"]
    wanted = {f"columns.{role}": [name] for role, name in keys.named.items()}
    if first.separator:  # A JSON row may leave out a feature, and is checked with all the rows.
        wanted["columns.observation"] = list(keys.observation or ())
    if expected is None:
        wanted |= {"ignore": list(keys.ignore), "categories": list(keys.categories)}
    for key, names in wanted.items():
        if absent := next((each for each in names if column_name(each) not in first.cells), None):
            raise UserError(
                f"{path} has no column {absent!r:.80}, which {keys.section}.{key} names; {has}"
                f"{suggestion(column_name(absent), first.cells)}"
            )
    if lacking := [role for role in needed if role not in roles]:
        raise UserError(f"{path} needs the columns {how_to_name(keys, lacking)}; {has}")
    taken = [*roles.values(), *entries]
    if twice := [name for name in [*entries, roles.get("action", "")] if taken.count(name) > 1]:
        raise UserError(f"{keys.section}.columns names {twice[0]!r} for two things")
    barred: dict[str | None, str] = dict.fromkeys(entries, "the action")
    barred |= {roles[role]: f"the {role}" for role in NEVER_FEATURES if role in roles}
    if user_column in barred:
        raise UserError(
            f"{path}: {user_column!r} is the column of ids, and so cannot be {barred[user_column]}"
        )

    features, is_listed = _features(path, first, keys, {*taken, user_column}, expected)
    barred[user_column] = "the column of ids"
    if wrong := next((name for name in features if name in barred), None):
        raise UserError(f"{path}: {wrong!r} is {barred[wrong]}, and so cannot be a feature")
    if len(set(features)) < len(features):
        raise UserError(f"{keys.section}.columns.observation lists a column twice")
    if expected is not None and (not is_listed or len(features) != len(expected)):
        raise UserError(
            f"{path} needs the run's features, {', '.join(expected):.300}, or its own names for "
            f"them in that order in {keys.section}.columns.observation; {has}"
        )
    return LogColumns(roles, features, is_listed, entries)


def _features(
    path: TableSource,
    first: Row,
    keys: LogKeys,
    taken: Collection[str | None],
    expected: Sequence[str] | None,
) -> tuple[list[str], bool]:
    if keys.observation is not None:
        return [*map(column_name, keys.observation)], True
    if expected is not None and first.cells.keys() >= set(expected):
        return list(expected), True
    ignored = {*map(column_name, keys.ignore)}
    if "obs_0" in first.cells:
        return [name for name in numbered(path, first, "obs") if name not in ignored], True
    return [
        name
        for name in first.cells
        if name not in taken
        and name not in ignored
        and not (UNNAMED.fullmatch(name) or MASKS.fullmatch(name))
        and not (name.startswith("next_") and name.removeprefix("next_") in first.cells)
    ], False
