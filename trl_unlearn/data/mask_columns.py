"""Reads a table's action masks: the columns `action_mask_0`... and `next_action_mask_0`..."""

import logging

import numpy as np

from trl_unlearn.core.codecs import Codecs, ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.masks import MASK
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.steps import numbered, parse_flag
from trl_unlearn.data.tables import Row

logger = logging.getLogger(__name__)


def mask_columns(
    path: TableSource, first: Row, actions: int | None, prefix: str = MASK
) -> list[str]:
    """Return a mask's columns, of which there must be none, or one for each of `actions`."""
    if prefix in first.cells:
        raise UserError(
            f"{path}: a mask needs a column for each action, {prefix}_0, {prefix}_1 and so on, "
            f"in place of {prefix!r}"
        )
    columns = numbered(path, first, prefix)
    if columns and actions not in (None, len(columns)):
        raise UserError(
            f"{path} has {len(columns)} {prefix} columns, and there are {actions} actions"
        )
    return columns


def log_mask_columns(
    path: TableSource, first: Row, codecs: Codecs | None, actions: int | None
) -> list[str]:
    """Return the columns of the masks before and after a step, if the run's rows append them."""
    count = codecs.actions.count if codecs else actions
    before = mask_columns(path, first, count)
    after = mask_columns(path, first, count, f"next_{MASK}")
    if len(before) != len(after):
        raise UserError(
            f"{path} has {len(before)} {MASK} columns and {len(after)} next_{MASK} columns"
        )
    if codecs is None:
        return before + after
    warn_of_other_masks(path, bool(before), codecs.observations)
    return before + after if codecs.observations.appends_mask else []


def warn_of_other_masks(path: TableSource, has_masks: bool, codec: ObservationCodec) -> None:
    """Warn of a log that has masks where the run has none, or the reverse."""
    if has_masks and codec.mask is None:
        logger.warning(
            "this run has no action masks, so the %s columns of %s are not read", MASK, path
        )
    if codec.appends_mask and not has_masks:
        logger.warning(
            "%s has no %s columns, so its TD targets take every action to be legal", path, MASK
        )


def read_masks(row: Row, columns: list[str]) -> list[bool]:
    return [row.read(name, parse_flag) for name in columns]


def with_masks(rows: Array, masks: Array, codec: ObservationCodec | None) -> Array:
    """Append masks to encoded observations. Where `codec` needs some and none came, allow all."""
    if codec and not codec.appends_mask:
        return rows
    if codec and not masks.shape[1]:
        masks = np.ones((len(rows), codec.mask_size), bool)
    return np.hstack([rows, masks.astype(rows.dtype)]) if masks.shape[1] else rows
