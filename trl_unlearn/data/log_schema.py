"""Learns how a named log's cells and actions are numbered, and encodes its rows as transitions.

A schema lists what is in the rows, and holds no statistic of them: numbers stay raw, for each shard
to scale. It is learned again after every deletion and every added batch.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from trl_unlearn.core.codecs import MAX_ACTIONS, Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import IS_FIRST, JOINS, Log, are_equal
from trl_unlearn.core.log_keys import ActionName
from trl_unlearn.core.personal import ANYONES, CROWD
from trl_unlearn.core.spaces import GAPS
from trl_unlearn.core.state import State
from trl_unlearn.core.table import distinct, fold, is_missing, is_text, spell
from trl_unlearn.data.action_columns import MOST_LEVELS, seem_continuous, unbounded
from trl_unlearn.data.encoding import Code, Encoder
from trl_unlearn.data.features import ColumnLayout
from trl_unlearn.data.learning_codes import learn_columns
from trl_unlearn.data.mask_columns import with_masks
from trl_unlearn.data.named_log import NEXT, NOW, NamedLog, bare_table, joined
from trl_unlearn.data.numbers import as_number
from trl_unlearn.data.steps import encode

logger = logging.getLogger(__name__)

# The key under which a model holds its schema.
COLUMNS = "columns"
# How an amount begins if it has a decimal or a thousands mark, after any sign or currency.
MARKED = re.compile(r"\W*\d+[.,'\s]\d")


@dataclass(frozen=True)
class LogSchema:
    """The code of each feature, the actions in order, and the rows of `history` in an observation.

    It is plain JSON, which a model holds under `COLUMNS`. `literal`, `styles` and `conventions` are
    the log's, and say how to read later rows. With `has_rare_actions`, fewer than `CROWD` people
    have some action that only the log lists. A continuous action has named `entries` instead.
    """

    features: dict[str, Code]
    actions: list[ActionName]
    history: int = 1
    literal: Sequence[str] = ()
    styles: dict[str, list[str]] = field(default_factory=dict)
    conventions: Mapping[str, Any] = field(default_factory=dict)
    has_fixed_actions: bool = False
    has_rare_actions: bool = False
    entries: Sequence[str] = ()

    @property
    def state(self) -> State:
        return {key: each for key, each in asdict(self).items() if each or key != "entries"}

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.features, {})

    @property
    def column_layout(self) -> ColumnLayout:
        """How to read the features of rows to act on."""
        styles = {name: self.styles.get(NOW + name, ()) for name in self.features}
        return ColumnLayout(None, kinds=self.encoder.kinds, categories=self.literal, styles=styles)

    @property
    def layout(self) -> list[Any]:
        """All that gives a network's inputs and outputs their meaning."""
        codes = self.features.values()
        inputs = [(each["kind"], each.get("values"), each.get("marks_missing")) for each in codes]
        return [inputs, [*map(folded_action, self.actions)]]

    @property
    def is_plain(self) -> bool:
        """Whether each input is a column's own number, with no gaps."""
        return bool(self.encoder.is_number.all())

    @property
    def suits_an_environment(self) -> bool:
        """Whether the inputs and the actions' indices can be taken for an environment's."""
        is_numbered = self.actions == list(range(len(self.actions)))
        return self.is_plain and (self.has_fixed_actions or is_numbered)

    def codecs(self, mask_size: int = 0) -> Codecs:
        """Return the spaces of a run that has no environment to take them from."""
        shape = [max(self.encoder.width, 1) * self.history]
        choices = {"type": "Discrete", "n": len(self.actions), "start": 0}
        description = {
            "observations": {"type": "Box", "shape": shape, "bytes": False, "scale": 1, GAPS: True},
            "actions": unbounded(len(self.entries)) if self.entries else choices,
        }
        codecs = Codecs.from_description(description).with_dtype(np.float64)
        return codecs.with_mask({"size": mask_size} if mask_size else None)

    def inputs(
        self, cells: Mapping[str, Array], rows: int, warned: set[str] | None = None
    ) -> Array:
        """Encode each of the `rows` alone. A gap is NaN, which a shard reads as its own mean.

        With `warned`, new categories and gaps get a warning, unless it is noted there already.
        """
        if not self.features:
            return np.zeros((rows, 1))
        table = bare_table(dict(cells), rows)
        for remark in self.encoder.novelties(table) if warned is not None else ():
            if warned is not None and (kind := remark.partition(", such as")[0]) not in warned:
                warned.add(kind)
                logger.warning("%s", re.sub("read as 0$", "read as its mean", remark))
        inputs = self.encoder.inputs(table)
        numbers = {name: cells[name] for name, text in self.encoder.kinds.items() if not text}
        for at, column in zip(
            np.flatnonzero(self.encoder.is_number), numbers.values(), strict=True
        ):
            inputs[:, at] = column
        return inputs


def learn_schema(logs: Sequence[NamedLog], history: int) -> LogSchema:
    """Learn a schema from a run's log, which comes first, and from its named sources."""
    owners = np.concatenate([_owners(log) for log in logs])
    columns = {name: joined([log.cells()[name] for log in logs]) for name in logs[0].features}
    features = learn_columns(bare_table(columns, len(owners), owners.tolist()), None).columns
    reading = history, list(logs[0].literal), logs[0].styles(), logs[0].conventions
    if (fixed := logs[0].actions) is not None:
        return LogSchema(features, _typed(fixed), *reading, has_fixed_actions=True)
    if not is_text(logs[0].steps["action"]):  # They are continuous.
        return LogSchema(features, [], *reading, True, entries=list(logs[0].entries))
    is_step = np.concatenate([log.links().is_step for log in logs])
    taken = np.concatenate([log.steps["action"] for log in logs])[is_step]
    if are_quantities(taken):
        return LogSchema(features, [], *reading, True, entries=["action"])
    actions = _actions_among(taken)
    pairs = np.unique(distinct(owners[is_step])[1] * len(actions) + action_indices(actions, taken))
    holders = zip(actions, np.bincount(pairs % max(len(actions), 1)).tolist(), strict=True)
    is_rare = any(count < CROWD and folded_action(name) not in ANYONES for name, count in holders)
    return LogSchema(features, actions, *reading, has_rare_actions=is_rare)


def _owners(log: NamedLog) -> Array:
    """Return each row's id. Rows that are no one's count as one person's."""
    owners: Array = np.array([*log.users, ""], object)[log.steps["user"] if log.users else 0]
    return np.broadcast_to(np.asarray(owners, object), len(log))


def are_quantities(taken: Array) -> bool:
    """Return whether actions that were read as text are a continuous one's values."""
    numbers = _typed([*filter(None, distinct(taken)[0])])
    return bool(numbers) and isinstance(numbers[0], float) and seem_continuous(np.array(numbers))


def require_plain_actions(
    source: object, log: NamedLog, fault: Callable[[int, str], UserError] | None = None
) -> None:
    """Refuse amounts that a stray word, or a mark as in 1,250, would make so many choices."""
    if log.actions or not is_text(taken := log.steps["action"]):
        return
    if len(texts := [*filter(None, distinct(taken)[0])]) <= MOST_LEVELS or are_quantities(taken):
        return
    words = [each for each in texts if as_number(each) is None and not MARKED.match(each)]
    if words and are_quantities(np.array(sorted({*texts} - {*words}), object)):
        row, cause = int((taken == words[0]).argmax()), f"{words[0]!r:.40} is no amount"
        raise fault(row, cause) if fault else UserError(f"in {source}, the action {cause}")
    if sum(bool(MARKED.match(each)) for each in texts) > len(texts) / 2:
        raise UserError(
            f"{source} has {len(texts):,} different actions: if they are amounts, set "
            "data.continuous=true, or else list them in data.columns.actions"
        )


def _actions_among(taken: Array) -> list[ActionName]:
    """List the actions in rising order, each in the spelling that it has most often."""
    texts, which = distinct(taken)
    counts = Counter(dict(zip(texts, np.bincount(which).tolist(), strict=True)))
    rarest_first = sorted(texts, key=lambda text: (counts[text], text))
    spelt = {fold(text): text for text in rarest_first}
    actions = _typed([spelt[folded] for folded in sorted(spelt)])
    if len(actions) > MAX_ACTIONS:
        raise UserError(
            f"the log has {len(actions):,} different actions, too many to choose among: if they "
            "are amounts, set data.continuous=true"
        )
    return actions if not actions or isinstance(actions[0], str) else sorted(actions)


def _typed(names: Sequence[str]) -> list[ActionName]:
    """Return the names as whole numbers or as floats, if all are written as those are."""
    numbers = [
        number
        for name in names
        if (number := as_number(name)) is not None and np.isfinite(number) and spell(number) == name
    ]
    if len(numbers) < len(names):
        return list(names)
    return [*numbers] if any(each % 1 for each in numbers) else [*map(int, numbers)]


def folded_action(action: ActionName) -> str:
    return fold(action if isinstance(action, str) else float(action))


def action_indices(actions: Sequence[ActionName], taken: Array) -> Array:
    """Return each action's place in `actions`. Without any, they are continuous."""
    if not is_text(taken):
        return taken
    texts, which = distinct(taken)
    if texts and not actions:
        return np.array(texts, np.float32)[which, None]
    places = {folded_action(name): at for at, name in enumerate(actions)}
    return np.array([places[fold(text)] for text in texts], np.int64)[which]


def history_rows(continues: Array, history: int) -> Array:
    """Return the rows `[n, history]` that each observation stacks, oldest first.

    An episode's first row stands in for those before it, as in Gymnasium's frame stacking.
    """
    rows = np.arange(len(continues))
    first = np.maximum.accumulate(np.where(np.roll(continues, 1), 0, rows))
    stacked: Array = np.maximum(rows[:, None] - np.arange(history)[::-1], first[:, None])
    return stacked


def observations(source: object, inputs: Array, masks: Array | None, codecs: Codecs) -> Array:
    """Return stacked inputs as rows of the run's observation space, with any masks."""
    codec = codecs.observations
    if not codec.has_gaps and np.isnan(inputs).any():
        raise UserError(f"{source} has a missing cell, and the environment's observation has none")
    masks = np.zeros((len(inputs), 0), bool) if masks is None else masks
    return with_masks(encode(source, inputs, codec, "feature"), masks, codec)


def transitions(
    source: object, log: NamedLog, schema: LogSchema, codecs: Codecs, takes_last_rows: bool = False
) -> Log:
    """Encode a log's steps. Each depends on the schema, and on its own person's rows alone.

    With `takes_last_rows`, a row after which the log was cut off is a step that stays where it is.
    """
    continues, terminated, is_step = log.links()
    if takes_last_rows:
        is_step = log.has_action()
    if not len(steps := np.flatnonzero(is_step)):
        raise UserError(
            f"{source} has no step to learn from: one needs an action, a reward, and a later row "
            "or the end of its episode"
        )
    following = np.arange(len(log)) + continues
    now = schema.inputs(log.cells(), len(log))
    stacked = history_rows(continues, schema.history)[steps]
    before = now[stacked].reshape(len(steps), -1)
    if log.cells(NEXT):
        after = _reached(log, schema, following, terminated | takes_last_rows)[steps]
    else:
        after = now[following[steps]]
    # A large log has room for few copies of its features.
    width = now.shape[1]
    del now
    after = np.hstack([before[:, width:], after]) if schema.history > 1 else after
    # An n-step return stops at any row that is no step, or is not where the last one led.
    is_linked = (np.diff(steps) == 1) & continues[steps[:-1]] & are_equal(after[:-1], before[1:])
    masks = next_masks = None
    if "mask" in log.steps:
        masks = log.steps["mask"][steps]
        last = ~continues[:, None]  # No row says what was legal after these.
        next_masks = log.steps.get("next_mask", log.steps["mask"][following] | last)[steps]
    before = observations(source, before, masks, codecs)
    after = observations(source, after, next_masks, codecs)
    columns = {
        "observation": before,
        "action": action_indices(schema.actions, log.steps["action"][steps]),
        "reward": log.steps["reward"][steps].astype(np.float32),
        "next_observation": after,
        "terminated": terminated[steps],
        "truncated": (~continues & ~terminated)[steps],
        "user": log.steps["user"][steps],
        IS_FIRST: np.diff((~np.roll(continues, 1)).cumsum()[steps], prepend=-1) != 0,
    }
    if "propensity" in log.steps:
        columns["propensity"] = log.steps["propensity"][steps]
    if JOINS in log.steps:  # A step joins training with the last of the rows that it reads.
        joins = log.steps[JOINS]
        columns[JOINS] = np.maximum(joins[stacked].max(1), joins[following[steps]])
        is_linked &= np.diff(columns[JOINS]) == 0
    columns["episode"] = np.concatenate([[0], (~is_linked).cumsum()])
    codec = codecs.observations
    return Log(log.users, columns, log.is_named, codec.width - codec.size)


def in_spaces(source: object, log: Log, codecs: Codecs, history: int = 1) -> Log:
    """Return any log as transitions in spaces that are fixed, as an environment's are."""
    if not isinstance(log, NamedLog):
        return log
    return transitions(source, log, learn_schema([log], history), codecs)


def _reached(log: NamedLog, schema: LogSchema, following: Array, terminated: Array) -> Array:
    """Encode what each row led to: its `next_` cells or, where those are blank, the next row's."""
    cells = {name: column[following] for name, column in log.cells().items()}
    has_stand_in = terminated | (following > np.arange(len(log)))
    for name, given in log.cells(NEXT).items():
        later, given = np.split(joined([cells[name], given]), 2)
        cells[name] = np.where(is_missing(given) & has_stand_in, later, given)
    return schema.inputs(cells, len(log))
