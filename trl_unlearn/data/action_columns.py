"""Finds and checks a table's continuous actions, which have a column for each entry."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from trl_unlearn.core.codecs import BoxCodec, Codecs
from trl_unlearn.core.errors import UserError, suggestion
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import Log
from trl_unlearn.core.log_keys import LogKeys
from trl_unlearn.core.spaces import Description
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.steps import numbered
from trl_unlearn.data.tables import Row, column_name

# With more values than this, and any fraction, a column of actions is continuous.
MOST_LEVELS = 100


def action_columns(
    path: TableSource, first: Row, keys: LogKeys, codecs: Codecs | None
) -> list[str]:
    """Return the column of each entry of a continuous action, or none if actions are discrete."""
    key, has = (
        f"{keys.section}.columns.action",
        f"it has {', '.join(filter(None, first.cells)):.600}",
    )
    given = [*map(column_name, keys.action_names)]
    box = codecs.actions if codecs and isinstance(codecs.actions, BoxCodec) else None
    is_numbered = "action_0" in first.cells and "action" not in first.cells and not given
    has_entries = len(given) > 1 or is_numbered
    if codecs is None and keys.is_continuous is not False and not keys.actions:
        if not (has_entries or keys.is_continuous):
            return []
    elif box is None:
        if has_entries:
            raise UserError(
                f"{path} has a column for each entry of a continuous action, and this agent needs "
                f"discrete actions, in the one column that {key} names"
            )
        return []
    if keys.actions:
        raise UserError(f"{key}s lists discrete actions, and the environment's are continuous")
    if absent := next((name for name in given if name not in first.cells), None):
        raise UserError(
            f"{path} has no column {absent!r:.80}, which {key} names; {has}"
            f"{suggestion(absent, first.cells)}"
        )
    columns = given or numbered(path, first, "action") or ["action"] * ("action" in first.cells)
    if len(set(columns)) != len(columns):
        raise UserError(f"{key} lists a column twice")
    if len(columns) != (size := len(box.low) if box else len(columns) or 1):
        raise UserError(
            f"{path} has {len(columns)} action columns, and an action has {size} entries: name "
            f"them action_0, action_1, ..., or list them in {key}; {has}"
        )
    return columns


def unbounded(size: int) -> Description:
    """Describe a log's continuous actions. Bounds would be some person's own values."""
    return {"type": "Box", "shape": [size], "bytes": False, "scale": 1, "dtype": "float32"}


def seem_continuous(values: Array) -> bool:
    """Return whether numbers have too many values to choose among, and are no whole codes."""
    return bool((values % 1).any()) and len(np.unique(values)) > MOST_LEVELS


def with_action_vectors(log: Log) -> Log:
    """Return transitions in which one column that seemed continuous is an action of one entry."""
    if (action := log.steps["action"]).ndim > 1 or action.dtype.kind != "f":
        return log
    return replace(log, steps=log.steps | {"action": action[:, None]})


def checked_actions(
    values: Array, columns: Sequence[str], codecs: Codecs | None, where: Callable[[int], str]
) -> Array:
    """Encode actions `[rows, entries]`. A row that is all gaps has no action.

    One outside the bounds is refused: it may be in other units, which clipping would hide.
    """
    codec = codecs.actions if codecs else BoxCodec(unbounded(len(columns)))
    assert isinstance(codec, BoxCodec)
    # Both sides are rounded alike, so that a bound itself is always within the bounds.
    with np.errstate(over="ignore"):
        actions, low, high = (each.astype(codec.dtype) for each in (values, codec.low, codec.high))
    is_wrong = ~((low <= actions) & (actions <= high)) & ~np.isnan(actions).all(1, keepdims=True)
    for row, entry in np.argwhere(is_wrong)[:1].tolist():
        found = "blank" if np.isnan(value := actions[row, entry]) else str(value)
        limits = f"the environment's actions run from {low[entry]!s} to {high[entry]!s} there"
        cause = limits if np.isfinite(high[entry] - low[entry]) else "the action's others are not"
        raise UserError(f"{where(row)}, column {columns[entry]!r}: it is {found}, and {cause}")
    return actions
