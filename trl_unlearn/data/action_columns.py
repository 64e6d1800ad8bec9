"""Finds and checks a table's continuous actions, which have a column for each entry."""

from collections.abc import Callable, Sequence

import numpy as np

from trl_unlearn.core.codecs import BoxCodec, Codecs
from trl_unlearn.core.errors import UserError, suggestion
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log_keys import LogKeys
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.steps import numbered
from trl_unlearn.data.tables import Row, column_name


def action_columns(
    path: TableSource, first: Row, keys: LogKeys, codecs: Codecs | None
) -> list[str]:
    """Return the column of each entry of a continuous action, or none if actions are discrete."""
    key, has = (
        f"{keys.section}.columns.action",
        f"it has {', '.join(filter(None, first.cells)):.600}",
    )
    given = [*map(column_name, keys.action_names)]
    if not (codecs and isinstance(codecs.actions, BoxCodec)):
        is_numbered = "action_0" in first.cells and "action" not in first.cells
        if len(given) > 1 or (is_numbered and not given):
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
    if len(columns) != (size := len(codecs.actions.low)):
        raise UserError(
            f"{path} has {len(columns)} action columns, and an action has {size} entries: name "
            f"them action_0, action_1, ..., or list them in {key}; {has}"
        )
    return columns


def checked_actions(
    values: Array, columns: Sequence[str], codec: BoxCodec, where: Callable[[int], str]
) -> Array:
    """Encode actions `[rows, entries]`. A row that is all gaps has no action.

    One outside the bounds is refused: it may be in other units, which clipping would hide.
    """
    # Both sides are rounded alike, so that a bound itself is always within the bounds.
    with np.errstate(over="ignore"):
        actions, low, high = (each.astype(codec.dtype) for each in (values, codec.low, codec.high))
    is_wrong = ~((low <= actions) & (actions <= high)) & ~np.isnan(actions).all(1, keepdims=True)
    for row, entry in np.argwhere(is_wrong)[:1].tolist():
        found = "blank" if np.isnan(value := actions[row, entry]) else str(value)
        raise UserError(
            f"{where(row)}, column {columns[entry]!r}: it is {found}, and the environment's "
            f"actions run from {low[entry]!s} to {high[entry]!s} there"
        )
    return actions
