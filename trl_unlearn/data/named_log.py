"""A log as its file has it: a row for each decision, with its cells under the file's own names."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import JOINS, Log, with_propensities
from trl_unlearn.core.log_keys import LastRow
from trl_unlearn.core.table import Table, distinct, fold, is_missing, is_text
from trl_unlearn.core.table_source import TableFormat
from trl_unlearn.data.cells import Cells
from trl_unlearn.data.conventions import COMMA, POINT, file_evidence, overruled, stated_for

# In `steps`, these come before a feature's name, and before that of its `next_` column.
NOW, NEXT = "now:", "next:"
EPISODE = "episode_name"
# This comes before the key of a column whose cells are more than plain numbers, as in 12 kg.
STYLE = "style:"
# This comes before the key of a text column that has numbers, which it keeps as they were written.
WRITTEN = STYLE + "written:"


class Links(NamedTuple):
    """For each row: whether the next one is of the same episode, or else why it is not.

    A row `is_step` if it has an action, a reward, and an end or a next observation.
    """

    continues: Array
    terminated: Array
    is_step: Array


@dataclass(frozen=True)
class NamedLog(Log):
    """A log's rows before they are encoded as transitions, which is how a run keeps them.

    Whether a column is text depends on everyone's cells, and `only` decides that again. So a log
    without someone equals one that never had them, and was read by the same decimal marks and order
    of day and month.

    `steps` has `user`, the cells of each feature and, as far as the file has them, `action` (text,
    or a continuous one's entries), `reward` (NaN if there is none), `time`, `episode_name`,
    `terminated`, `truncated`, `propensity`, `mask` and `next_mask`. Rows are sorted by user id,
    episode and time. Features in `literal` are always text. `actions` are those that the config or
    an environment fixes. Without a `last_row`, each row is a whole episode. `conventions` has the
    config's `decimal` and `day_first`. `entries` names those of a continuous action.
    """

    features: Sequence[str] = ()
    literal: Sequence[str] = ()
    actions: Sequence[str] | None = None
    last_row: LastRow | None = None
    conventions: Mapping[str, Any] = field(default_factory=dict)
    entries: Sequence[str] = ()

    def cells(self, prefix: str = NOW) -> dict[str, Array]:
        """Return the columns of the features, or with `NEXT` those of their next values."""
        return {
            name: self.steps[prefix + name] for name in self.features if prefix + name in self.steps
        }

    def _numbers(self) -> dict[str, Array]:
        return {
            key: column
            for key, column in self.steps.items()
            if key.startswith((NOW, NEXT, "reward", "time")) and not is_text(column)
        }

    def styles(self) -> dict[str, list[str]]:
        """List how each column of numbers was written, by its key, to read others alike."""
        columns = self._numbers()
        styles = {key: self.steps[STYLE + key] for key in columns if STYLE + key in self.steps}
        found = replace(bare_table(columns, len(self)), styles=styles).column_styles()
        return {key: found[key] for key in sorted(columns) if key in found}

    def beside(self, target: "NamedLog") -> Self:
        """Return a source's rows with text in the features in which its `target` has text."""
        texts = [name for name, column in target.cells().items() if is_text(column)]
        styles, numbers = target.styles(), target._numbers()
        filled = (key for key, column in numbers.items() if not np.isnan(column).all())
        return replace(self, literal=texts)._settled({key: styles.get(key, ()) for key in filled})

    def order(self) -> Array:
        """Return the indices that sort the rows. Those without a time keep their order."""
        keys = [self.steps["time"]] if "time" in self.steps else []
        if EPISODE in self.steps:
            names, which = distinct(self.steps[EPISODE])
            keys.append(_ranks(names)[which])
        if self.users:
            keys.append(_ranks(self.users)[self.steps["user"]])
        return np.lexsort(keys) if keys else np.arange(len(self))

    def sorted(self, order: Array) -> Self:
        """Return it with its rows in `order`, and its users in that of their ids."""
        steps = {name: column[order] for name, column in self.steps.items()}
        if self.users:
            steps["user"] = _ranks(self.users)[steps["user"]]
        return replace(self, users=sorted(self.users), steps=steps)._settled()

    def same_episode(self) -> Array:
        """Return whether each row but the last has the person and episode of the next."""
        columns = (self.steps[name] for name in ("user", EPISODE) if name in self.steps)
        is_same: Array = np.all([column[1:] == column[:-1] for column in columns], 0)
        return is_same

    def first_tie(self) -> int | None:
        """Return the first row whose time is also that of the next in its episode."""
        if "time" not in self.steps:
            return None
        ties = np.flatnonzero(self.same_episode() & (np.diff(self.steps["time"]) == 0))
        return int(ties[0]) if len(ties) else None

    def continues(self) -> Array:
        """Return whether each row is followed by the next one of its episode."""
        ends = self._flag("terminated") | self._flag("truncated") | (self.last_row is None)
        continues: Array = np.append(self.same_episode(), False) & ~ends
        return continues

    def has_action(self) -> Array:
        is_blank = is_missing(self.steps["action"])  # A continuous one is whole, or all gaps.
        return ~(is_blank if is_blank.ndim == 1 else is_blank[:, 0])

    def links(self) -> Links:
        continues, has_action = self.continues(), self.has_action()
        is_cut = self._flag("truncated") | (self.last_row == "truncated")
        terminated = self._flag("terminated") | (~continues & ~is_cut)
        # A last row without an action only shows the state in which the step before it ended.
        terminated = terminated | (continues & np.roll(terminated & ~has_action, -1))
        has_next, reached = continues, self.cells(NEXT)
        if reached and len(reached) == len(self.features):
            has_next = continues | ~np.all([*map(is_missing, reached.values())], 0)
        is_step = has_action & ~np.isnan(self.steps["reward"]) & (terminated | has_next)
        return Links(continues, terminated, is_step)

    def followed_by(self, batch: Log, joins: int) -> Self:
        """Merge in a batch that joins training in round `joins`. It may continue any episode."""
        places = {user: at for at, user in enumerate(dict.fromkeys(self.users + batch.users))}
        first = {JOINS: np.zeros(len(self), np.int64)} | self.steps
        second = batch.steps | {
            "user": np.array([places[user] for user in batch.users], np.int64)[batch.steps["user"]],
            JOINS: np.full(len(batch), joins),
        }
        with_propensities(first, second)
        plain = np.full(len(self), "", object), np.full(len(batch), "", object)  # No style.
        steps = {
            name: joined([first.get(name, plain[0]), second.get(name, plain[1])])
            for name in first | second
        }
        both = replace(self, users=list(places), steps=steps)
        return both.sorted(both.order())

    def _flag(self, name: str) -> Array:
        return self.steps.get(name, np.zeros(len(self), bool))

    def _kept(self, rows: Array, people: Array) -> Self:
        return super()._kept(rows, people)._settled()

    def _settled(self, like: Mapping[str, Collection[str]] | None = None) -> Self:
        """Make numbers of each text feature that has no word left, in its next values either.

        A source's are read `like` these styles of its target.
        """
        steps = dict(self.steps)
        for name in (each for each in self.features if each not in self.literal):
            for key, read in self._feature_as_numbers(name, like).items():
                steps[key], steps[STYLE + key] = read
                steps.pop(WRITTEN + key, None)
        kept = {key: own for key, own in steps.items() if not key.startswith(STYLE) or any(own)}
        settled = replace(self, steps=kept)
        # A column that has become numbers may settle the decimal mark of another.
        return settled._settled(like) if len(settled._numbers()) > len(self._numbers()) else settled

    def _feature_as_numbers(
        self, name: str, like: Mapping[str, Collection[str]] | None
    ) -> dict[str, tuple[Array, Array]]:
        """Parse a text feature and any next values of it, by their keys: both, or neither."""
        keys = [key for key in (NOW + name, NEXT + name) if key in self.steps]
        keys = [key for key in keys if is_text(self.steps[key])]
        read = {key: each for key in keys if (each := self._as_numbers(key, name, like))}
        if len(read) in (0, len(keys)):
            return read
        # The one that was read may settle the other's decimal mark.
        ((key, (numbers, styles)),) = read.items()
        partly = replace(self, steps=self.steps | {key: numbers, STYLE + key: styles})
        other = partly._feature_as_numbers(name, like)
        return other and read | other

    def _as_numbers(
        self, key: str, name: str, like: Mapping[str, Collection[str]] | None
    ) -> tuple[Array, Array] | None:
        """Parse a text column as a fresh run would: each batch in the light of the earlier."""
        cells, blank = self.steps[key], np.full(len(self), "", object)
        cells = np.where((written := self.steps.get(WRITTEN + key, blank)) == "", cells, written)
        trained = like.get(key, like.get(NOW + name)) if like else None
        if trained is not None:
            trained = overruled(trained, stated_for(TableFormat(**self.conventions), name))
        numbers, styles = np.full(len(self), np.nan), blank
        joins = self.steps.get(JOINS, np.zeros(len(self)))
        for rows in (joins == each for each in np.unique(joins)):
            if not (read := as_numbers(cells[rows], name, self.conventions, trained, self._marks)):
                return None
            numbers[rows], styles[rows] = read
            if not like and not np.isnan(numbers).all():
                so_far = replace(bare_table({key: numbers}, len(self)), styles={key: styles})
                trained = so_far.column_styles().get(key, ())
        return numbers, styles

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the columns of numbers show."""
        styles, numbers = self.styles(), self._numbers()
        # A column with plain fractions has no style.
        listed = (styles.get(key, [POINT]) for key in numbers)
        return {POINT, COMMA}.intersection(itertools.chain(*listed))


def bare_table(columns: dict[str, Array], rows: int, users: Sequence[str] = ()) -> Table:
    """Wrap columns in a `Table` that has no target and no fingerprints."""
    blank = np.zeros(rows)
    return Table(columns, np.arange(rows)[:, None], blank, list(users), blank, True)


def _ranks(names: Sequence[str]) -> Array:
    return np.argsort(sorted(range(len(names)), key=names.__getitem__))


def as_numbers(
    column: Array,
    name: str,
    conventions: Mapping[str, Any],
    trained: Collection[str] | None = None,
    marks: Collection[str] = (),
) -> tuple[Array, Array] | None:
    """Return texts as numbers and their styles, or None unless each is a number, a date or a gap.

    Yes and no are 1 and 0. `trained` has the styles of any earlier file's column, and `marks` the
    decimal marks of other columns.
    """
    cells, (texts, which) = Cells(name), distinct(column)
    for text in texts:
        cells.add(text, "the log")
    earlier = None if trained is None else {name: trained}
    file = file_evidence({name: cells.forms}, earlier, TableFormat(**conventions), "")[name]
    try:
        numbers, styles = cells.numbers(file._replace(shown={*file.shown, *marks}), trained)
    except UserError:
        return None
    return numbers[which], np.full(len(column), "", object) if styles is None else styles[which]


def as_texts(column: Array) -> Array:
    if is_text(column):
        return column
    numbers, which = distinct(column)
    texts: Array = np.array([*map(fold, numbers)], object)[which]
    return texts


def joined(columns: Sequence[Array]) -> Array:
    """Concatenate columns, as text if any of them is."""
    return np.concatenate([*map(as_texts, columns)] if any(map(is_text, columns)) else columns)
