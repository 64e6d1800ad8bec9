"""Reads a log that has its own column names, words for actions, or no next observations."""

import functools
import logging
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import Log
from trl_unlearn.core.log_keys import LastRow, LogKeys
from trl_unlearn.core.masks import MASK
from trl_unlearn.core.people import NOBODY, parse_user
from trl_unlearn.core.table import fold, is_missing, is_text, spell
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.action_columns import checked_actions
from trl_unlearn.data.conventions import (
    COMMA,
    POINT,
    FileEvidence,
    Form,
    overruled,
    settle,
    shown_by,
    stated_for,
)
from trl_unlearn.data.features import ColumnLayout, table_from_rows
from trl_unlearn.data.log_columns import LogColumns
from trl_unlearn.data.log_owners import LogOwners
from trl_unlearn.data.log_schema import are_quantities, require_plain_actions
from trl_unlearn.data.mask_columns import mask_columns, read_masks
from trl_unlearn.data.named_log import EPISODE, NEXT, NOW, STYLE, WRITTEN, NamedLog, as_numbers
from trl_unlearn.data.numbers import THOUSANDS, as_number, form_of
from trl_unlearn.data.placeholders import Measured, PlaceholderCheck, Places
from trl_unlearn.data.steps import is_blank, parse_flag
from trl_unlearn.data.tables import Row, column_name

logger = logging.getLogger(__name__)

# Other marks of a gap, such as - and ?, may be actions.
NO_ACTION = {"", "na", "n/a", "#n/a", "<na>", "nan", "null"}
SHOWN_ACTIONS = 12
NUMERIC_ROLES = ("reward", "time", "propensity")
FLAG_ROLES = ("terminated", "truncated")


@dataclass(frozen=True)
class Expected:
    """What a file must fit: an environment's `codecs`, or a run's features and their `kinds`.

    `kinds` says of each feature, in order, whether it is text. `actions` are any that are fixed.
    `styles` is the `NamedLog.styles` of the run's log.
    """

    codecs: Codecs | None = None
    kinds: Mapping[str, bool] | None = None
    literal: Sequence[str] = ()
    actions: Sequence[str] | None = None
    styles: Mapping[str, Sequence[str]] | None = None

    @classmethod
    def of(cls, codecs: Codecs | None, actions: int | None, like: Log | None) -> "Expected":
        """Expect the columns of the run's log if it is named, and else any fixed spaces."""
        if isinstance(like, NamedLog):
            reached = like.cells(NEXT)
            kinds = {  # A feature that is all gaps so far may yet be text.
                name: is_text(column)
                or all(is_missing(each).all() for each in (column, reached.get(name, column)))
                for name, column in like.cells().items()
            }
            return cls(codecs, kinds, like.literal, like.actions, like.styles())
        if codecs and not codecs.actions.is_discrete:
            return cls(codecs)
        lowest, count = (codecs.actions.lowest, codecs.actions.count) if codecs else (0, actions)
        return cls(codecs, actions=[str(lowest + at) for at in range(count)] if count else None)


def action_text(cell: Any) -> str:
    """Return an action as a log keeps it, so that 10 and 10.0 are one. No action is ""."""
    if isinstance(cell, list | dict | tuple):
        raise ValueError("an action should be one word or number")
    text = "" if cell is None else str(cell).strip()
    if text.casefold() in NO_ACTION:
        return ""
    is_code = re.match(r"0\d", text) or ("," in text and THOUSANDS.fullmatch(text))
    return text if is_code or (number := as_number(text)) is None else spell(number)


def _may_be_thousands(cell: Any) -> bool:
    return isinstance(cell, str) and "." in cell and THOUSANDS.fullmatch(cell) is not None


class NamedReader:
    """Reads one file into a `NamedLog`. It keeps arrays, and no Python object for a row."""

    def __init__(
        self, path: TableSource, first: Row, keys: LogKeys, columns: LogColumns, expected: Expected
    ) -> None:
        self._path, self._keys, self._expected = path, keys, expected
        self._columns, self._roles = columns, columns.roles
        self._first, self._places = first, Places(path)
        # The file's name for each of the run's features, and for any next value of one.
        self._features = list(expected.kinds or columns.features)
        paired = list(zip(self._features, columns.features, strict=True))
        taken = {*columns.roles.values(), *columns.features, *columns.entries}
        self._read = {NOW + name: own for name, own in paired} | {
            NEXT + name: f"next_{own}"
            for name, own in paired
            if f"next_{own}" in first.cells and f"next_{own}" not in taken
        }
        listed = {*expected.literal, *map(column_name, keys.categories)}
        self._literal = [name for name in self._features if name in listed]
        count = len(expected.actions or keys.actions or ()) or None
        self._masks = {
            name: own
            for name, prefix in (("mask", MASK), ("next_mask", f"next_{MASK}"))
            if (own := mask_columns(path, first, count, prefix))
        }
        self._choices = self._fixed_actions()
        self._conventions = {"decimal": path.format.decimal, "day_first": path.format.day_first}

    def _fixed_actions(self) -> dict[str, str] | None:
        """Map each action that the file may have, folded, to the run's name for it."""
        key, own = f"{self._keys.section}.columns.actions", self._keys.actions
        names, theirs = [*map(action_text, own or ())], self._expected.actions
        masked = self._masks.get("mask", ()) if self._expected.kinds is None else ()
        if not (names := names or [*(theirs or ())] or [*map(str, range(len(masked)))]):
            return None
        if len({*map(fold, names)} - {""}) < len(names):
            raise UserError(f"{key} should list each action once, and none that means a gap")
        if theirs is None and self._expected.kinds is not None:
            raise UserError(f"to say which is which, {key} needs data.columns.actions too")
        if theirs is not None and len(theirs) != len(names):
            raise UserError(f"{key} lists {len(names)} actions, and the run has {len(theirs)}")
        is_renamed = self._expected.kinds is not None and theirs is not None
        return dict(zip(map(fold, names), theirs if is_renamed and theirs else names, strict=True))

    @property
    def _last_row(self) -> LastRow | None:
        """How a last row is treated, or None if nothing puts the rows in sequences."""
        is_ordered = self._roles.keys() & {"time", "episode", *FLAG_ROLES} or self._keys.history > 1
        if self._keys.last_row or not (is_ordered or len(self._read) > len(self._features)):
            return self._keys.last_row
        return "truncated" if "terminated" in self._roles else "terminated"

    def read(self, rows: Iterable[Row], owners: LogOwners) -> NamedLog:
        """Return the rows of the people whom `owners` lets in, in the order of the file."""
        roles, marks, flags = self._roles, array("q"), array("b")
        actions: dict[Any, int] = {}
        episodes: dict[str, int] = {}
        masks = [name for own in self._masks.values() for name in own]
        texts: list[str] = []
        first_rows: list[tuple[str, Any]] = []

        def kept() -> Iterator[Row]:
            is_one_step = self._last_row is None
            for row in rows:
                ends = [_flag(row, roles.get(role)) for role in FLAG_ROLES]
                episode = row.read(roles["episode"], parse_user) if "episode" in roles else ""
                if (place := owners.place(row, episode, is_one_step or any(ends))) is None:
                    continue
                self._require_the_same_keys(row)
                if (cell := repr(row.cells.get(roles.get("action", "")))) not in actions:
                    actions[cell] = len(texts)
                    texts.append(self._action(row))
                    first_rows.append((row.where, row.cells.get(roles.get("action", ""))))
                episode = str(place) if owners.has_no_owner and not episode else episode
                marks.extend((place, actions[cell], episodes.setdefault(episode, len(episodes))))
                flags.extend([*ends, *read_masks(row, masks)])
                self._places.add(row)
                yield row
            owners.finish(self._columns.features if not self._columns.is_listed else ())

        steps = self._cells(kept())
        self._require_clear_actions(first_rows)
        user, action, episode = np.asarray(marks).reshape(-1, 3).T
        steps["user"] = np.full_like(user, NOBODY) if owners.has_no_owner else user.copy()
        if "action" in roles:
            steps["action"] = np.array(texts, object)[action]
        if "episode" in roles or owners.has_no_owner:
            steps[EPISODE] = np.array(list(episodes), object)[episode]
        marked, start = np.asarray(flags, bool).reshape(len(user), -1), len(FLAG_ROLES)
        steps |= {role: marked[:, at] for at, role in enumerate(FLAG_ROLES) if role in roles}
        for name, own in self._masks.items():
            steps[name] = marked[:, start : (start := start + len(own))]
        kinds = self._expected.kinds or {}
        log = NamedLog(
            [] if owners.has_no_owner else owners.users,
            steps,
            owners.has_users,
            len(self._masks.get("mask", ())),
            self._features,
            # What is text in the run's log stays so, even if this file alone has no word in it.
            [name for name in self._features if name in self._literal or kinds.get(name)],
            list(self._choices.values()) if self._choices else None,
            self._last_row,
            self._conventions,
            list(self._columns.entries),
        )
        self._check(log)
        return log

    def _require_the_same_keys(self, row: Row) -> None:
        """Refuse JSON rows with other keys: the features would depend on whose row came first."""
        if not self._columns.is_listed and row.cells.keys() != self._first.cells.keys():
            later = (name for name in row.cells if name not in self._first.cells)
            every = ",".join([*self._features, *later])
            raise UserError(
                f"{row.where} has other keys than the first row: list the features, as in "
                f"{self._keys.section}.columns.observation=[{every:.300}]"
            )

    def _action(self, row: Row) -> str:
        def parse(cell: Any) -> str:
            if _may_be_thousands(cell) and COMMA in self._stated(column):
                cell = cell.replace(".", "")
            if not (text := action_text(cell)) or self._choices is None:
                return text
            if fold(text) not in self._choices:
                raise ValueError(
                    f"{cell!r:.40} is not among the actions {', '.join(self._choices):.100}; "
                    f"{self._keys.section}.columns.actions lists them all, in order"
                )
            return self._choices[fold(text)]

        column = self._roles.get("action", "")
        return "" if not column or row.cells.get(column) is None else row.read(column, parse)

    def _require_clear_actions(self, cells: Sequence[tuple[str, Any]]) -> None:
        """Refuse an action such as 1.000 beside 500, unless the config says what its point is."""
        column = self._roles.get("action", "")
        padded = [
            each for each in cells if _may_be_thousands(each[1]) and each[1].strip()[-1] == "0"
        ]
        if not padded or self._stated(column) & {POINT, COMMA}:
            return
        numbers = ((cell, as_number(cell)) for _, cell in cells)
        forms: set[Form] = {form_of(cell, number) for cell, number in numbers if number is not None}
        file = FileEvidence(
            set(), shown_by(forms), set(), self._first.separator, self._keys.section
        )
        if settle(forms, None, file, is_padded=True) != POINT:
            where, cell = padded[0]
            raise UserError(
                f"{where}, column {column!r}: {cell.strip()!r} has a mark that may be for "
                f"thousands or a fraction: set {file.setting(COMMA, column)} for thousands, or "
                f"{file.setting(POINT, column)}"
            )

    def _cells(self, rows: Iterator[Row]) -> dict[str, Array]:
        """Read the features, and the reward, time and propensity, with the reader of any table."""
        numeric = {role: self._roles[role] for role in NUMERIC_ROLES if role in self._roles}
        entries = {f"action_{at}": own for at, own in enumerate(self._columns.entries)}
        numeric |= entries
        named, expected, kinds = self._read | numeric, self._expected, None
        if expected.kinds is not None or expected.codecs:
            texts = {} if expected.codecs else expected.kinds or {}
            kinds = {own: texts.get(key.partition(":")[2], False) for key, own in named.items()}
        literal = [own for key, own in self._read.items() if key.partition(":")[2] in self._literal]
        styles: dict[str, Collection[str]] | None = None
        if (known := expected.styles) is not None:
            keys = {
                own: key if key in known else key.replace(NEXT, NOW, 1)
                for key, own in named.items()
            }
            styles = {own: known.get(key, ()) for own, key in keys.items()}
            if self._keys.section != "data":
                styles = {own: overruled(each, self._stated(own)) for own, each in styles.items()}
        layout = ColumnLayout(
            None,
            kinds=kinds,
            only=[*named.values()],
            categories=literal,
            styles=styles,
            keeps_written=True,
            twins=[(named[NOW + f], named[NEXT + f]) for f in self._features if NEXT + f in named],
        )
        table = table_from_rows(self._path, rows, layout)
        steps = {key: table.columns[own] for key, own in named.items()}
        for key, own in named.items():
            if own in table.styles and not (is_text(steps[key]) and key in numeric):
                steps[(WRITTEN if is_text(steps[key]) else STYLE) + key] = table.styles[own]
        steps |= {role: self._numbers(role, own, steps[role]) for role, own in numeric.items()}
        if columns := self._columns.entries:
            values = np.column_stack([steps.pop(each) for each in entries])
            steps["action"] = checked_actions(values, columns, expected.codecs, self._where)
        return steps

    def _stated(self, column: str) -> set[str]:
        return stated_for(self._path.format, column)

    def _numbers(self, role: str, name: str, column: Array) -> Array:
        """Return a column that must be numbers. With yes and no, it is text so far."""
        if not is_text(column):
            return column
        if read := as_numbers(column, name, self._conventions):
            return read[0]

        @functools.cache
        def is_word(text: str) -> bool:
            return as_numbers(np.array([text], object), name, self._conventions) is None

        row = next((at for at, text in enumerate(column) if is_word(text)), 0)
        what = "a number or a date" if role == "time" else "a number"
        raise self._fault(row, name, f"it should be {what}, not {column[row]!r:.40}")

    def _where(self, row: int) -> str:
        return f"{self._path}, {self._places[row]}"

    def _fault(self, row: int, column: str, cause: str) -> UserError:
        return UserError(f"{self._where(row)}, column {column!r}: {cause}")

    def _refuse(self, is_wrong: Array, column: str, cause: str) -> None:
        if is_wrong.any():
            raise self._fault(int(is_wrong.argmax()), column, cause)

    def _check(self, log: NamedLog) -> None:
        steps, roles = log.steps, self._roles
        if "time" in steps:
            self._refuse(np.isnan(steps["time"]), roles["time"], "each row needs a time")
        if "propensity" in steps and "action" in steps:
            # That of a continuous action is a density.
            most, cause = (np.inf, "") if self._columns.entries else (1, ", and at most 1")
            is_valid = (steps["propensity"] > 0) & (steps["propensity"] <= most)
            cause = f"a propensity should be above 0{cause}"
            self._refuse(~is_valid & log.has_action(), roles["propensity"], cause)
        if (codecs := self._expected.codecs) is None:
            return
        size, stacked = codecs.observations.size, len(self._features) * self._keys.history
        if stacked != size:
            rows = f" in each of {self._keys.history} rows" * (self._keys.history > 1)
            raise UserError(
                f"{self._path} has {len(self._features)} feature columns{rows} "
                f"({', '.join(self._columns.features):.300}), and an observation has {size}: list "
                f"them in its order in {self._keys.section}.columns.observation"
            )
        for name, column in log.cells().items():
            cause = "it is missing, and an environment's observation has no gaps"
            self._refuse(np.isnan(column), self._read[NOW + name], cause)

    def require_plain_actions(self, log: NamedLog) -> None:
        require_plain_actions(
            self._path, log, lambda row, cause: self._fault(row, self._roles["action"], cause)
        )

    def in_order(self, log: NamedLog) -> tuple[NamedLog, Array]:
        """Sort the rows that were read, and return each one's place in the file. No two may tie."""
        log = log.sorted(order := log.order())
        if (tie := log.first_tie()) is not None:
            raise self._fault(
                order[tie + 1],
                self._roles["time"],
                f"the same person has this time in {self._places[order[tie]]}, so the order is not "
                f"known: remove a repeated row, give a finer time, or set {self._keys.section}."
                "columns.episode if they are of two episodes",
            )
        return log, order

    def without_lost_rewards(
        self, log: NamedLog, lost: Sequence[float] | None, check: PlaceholderCheck | None
    ) -> NamedLog:
        """Blank the rewards that are `lost`. With a `check`, first name any placeholders."""
        rewards = log.steps["reward"]
        if check:
            counted = np.arange(len(log))
            if log.users:
                is_in = np.array([*map(check.user_filter, log.users)])
                counted = np.flatnonzero(is_in[log.steps["user"]])
            numbers = {
                own: Measured(log.steps[key][counted], key)
                for key, own in self._read.items()
                if not is_text(log.steps[key])
            }
            places = self._places.of(counted)
            check.name_observations(self._path, numbers, places)
            check.settle_rewards(self._path, rewards[counted], places, lost)
            if len(blank := np.flatnonzero(np.isnan(rewards) | ~log.has_action())):
                logger.warning(
                    "%s: rows without an action or a reward are only the next observations of "
                    "others: %s, first in %s%s",
                    self._path,
                    f"{len(blank):,}",
                    self._places[blank[0]],
                    ". Their rewards are not learned from: move each to the action that earned it"
                    * bool(np.nan_to_num(rewards[blank]).any()),
                )
        blanked = np.where(np.isin(rewards, lost or []), np.nan, rewards)
        return replace(log, steps=log.steps | {"reward": blanked})

    def describe(self, log: NamedLog, has_steps: bool = True) -> str:
        """Say what the features and the actions are, and how the rows make steps."""
        section, cells = self._keys.section, log.cells()
        features = ", ".join(
            self._read[NOW + name] + " (text)" * is_text(cells[name]) for name in log.features
        )
        # Any that nobody asked for may give the outcome away, so all of those are named.
        chosen = f"{features or 'none'} ({section}.columns.observation chooses others)"
        listed = f"{features or 'none':.1000}"
        parts = [f"{self._path}: the features are {listed if self._columns.is_listed else chosen}"]
        if entries := self._columns.entries:
            parts.append(f"The action is continuous, in {', '.join(entries):.600}")
        elif log.actions is None and are_quantities(log.steps["action"]):
            parts.append(f"The action is continuous, in {self._roles['action']}")
        elif taken := Counter(filter(None, log.steps["action"])).most_common(SHOWN_ACTIONS + 1):
            counted = [f"{name!r:.40} ({count:,})" for name, count in taken[:SHOWN_ACTIONS]]
            parts.append(
                f"The actions are {', '.join(counted)}{', ...' * (len(counted) < len(taken))}"
            )
        if has_steps:
            parts += _how_rows_are_linked(log, section, self._roles)
        return ". ".join(parts)


def _how_rows_are_linked(log: NamedLog, section: str, roles: Mapping[str, str]) -> Collection[str]:
    if log.last_row is None:
        return [
            "Each row is a whole episode, as in a bandit, since nothing orders them: if a person's "
            f"rows follow each other, set {section}.columns.time"
        ]
    order = repr(roles["time"]) if "time" in roles else "the file"
    last = "A last row" + " that is not marked" * bool(roles.keys() & FLAG_ROLES)
    outcome = f"ends its episode ({section}.last_row=truncated if the log was only cut off there)"
    if log.last_row == "truncated":
        outcome = (
            "was only cut off, and is no step without a next observation "
            f"({section}.last_row=terminated if it ends its episode)"
        )
    return [f"Each person's rows follow the order of {order}", f"{last} {outcome}"]


def _flag(row: Row, column: str | None) -> bool:
    """Read whether an episode ends at this row. A blank cell says that it does not."""
    if column is None or is_blank(row.cells.get(column)):
        return False
    return row.read(column, parse_flag)
