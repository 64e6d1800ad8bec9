"""Reads the rows that an agent is asked to act on, a chunk at a time where they stand alone."""

import itertools
from collections.abc import Iterator

import numpy as np

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log_keys import LogKeys
from trl_unlearn.core.masks import MASK, NONE_LEGAL
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data import steps
from trl_unlearn.data.arrays import is_npz
from trl_unlearn.data.features import chunks_from_rows
from trl_unlearn.data.log_columns import find_columns
from trl_unlearn.data.log_owners import LogOwners
from trl_unlearn.data.log_schema import LogSchema, history_rows, observations
from trl_unlearn.data.mask_columns import mask_columns, read_masks
from trl_unlearn.data.named_reader import FLAG_ROLES, Expected, NamedReader
from trl_unlearn.data.npz_logs import npz_observations
from trl_unlearn.data.tables import Row, column_name

ROWS_PER_CHUNK = 8192

# Encoded observations without any appended mask, and the masks in columns of their own.
Chunk = tuple[Array, Array | None]


def read_observations(path: TableSource, codecs: Codecs) -> Iterator[Chunk]:
    """Yield the observations in the columns `obs_0`..., or the images in an NPZ."""
    if is_npz(path):
        yield from npz_observations(path, codecs)
        return
    first, rows = steps.open_rows(path, ["obs_0"], "obs_0", None, is_answered=True)
    rows, codec = steps.without_late_columns(path, first, rows, ()), codecs.observations
    numbers = steps.Numbers(steps.numbered(path, first, "obs"), codec, path.format)
    for chunk, masks in _chunks(path, first, rows, codecs):
        for row in chunk:
            numbers.add(row)
        seen = steps.encode(path, numbers.take(), codec, "obs")
        yield _with_a_legal_action(chunk, seen, masks, codecs)
    numbers.table()  # A decimal mark may be settled by any later row.


def read_named_observations(
    path: TableSource, schema: LogSchema, codecs: Codecs, keys: LogKeys, user_column: str | None
) -> Iterator[Chunk]:
    """Yield the observations in a log's own columns. A history is of each person's earlier rows."""
    features, user_column = list(schema.features), user_column and column_name(user_column)
    known = features or [*filter(None, [user_column]), *map(column_name, keys.named.values())]
    first, rows = steps.open_rows(
        path, known or ["action"], ", ".join(known), None, is_answered=True
    )
    if first.separator and (lacking := [name for name in features if name not in first.cells]):
        raise UserError(
            f"{path} lacks the agent's features {', '.join(lacking):.300}; it has "
            f"{', '.join(first.cells):.600}"
        )
    plain = codecs.with_mask(None) if codecs.observations.appends_mask else codecs
    if schema.history > 1 and features:
        seen, masks = _histories(path, first, rows, schema, codecs, keys, user_column)
        for start in range(0, len(seen), ROWS_PER_CHUNK):
            own = slice(start, start + ROWS_PER_CHUNK)
            yield observations(path, seen[own], None, plain), None if masks is None else masks[own]
        return
    if not features:
        for chunk, masks in _chunks(path, first, rows, codecs):
            seen = np.zeros((len(chunk), schema.history))
            yield _with_a_legal_action(chunk, observations(path, seen, None, plain), masks, codecs)
        return
    columns, warned = _masks(path, first, codecs), set[str]()
    rows, again = itertools.tee(rows)
    for table in chunks_from_rows(path, rows, schema.column_layout):
        chunk = list(itertools.islice(again, len(table)))
        seen = observations(path, schema.inputs(table.columns, len(table), warned), None, plain)
        yield _with_a_legal_action(chunk, seen, _read_masks(chunk, columns), codecs)


def _histories(
    path: TableSource,
    first: Row,
    rows: Iterator[Row],
    schema: LogSchema,
    codecs: Codecs,
    keys: LogKeys,
    user_column: str | None,
) -> Chunk:
    """Read the whole file, and stack each row's inputs after its person's earlier ones."""
    ordering = ("time", "episode", *FLAG_ROLES)
    named = {
        role: name
        for role, name in keys.named.items()
        if role in ordering and (role not in FLAG_ROLES or column_name(name) in first.cells)
    }
    ignore = [name for name in keys.ignore if column_name(name) in first.cells]
    keys = LogKeys("data", named, list(schema.features), ignore=ignore, history=schema.history)
    columns = find_columns(path, first, keys, (), user_column)
    roles = {role: name for role, name in columns.roles.items() if role in ordering}
    expected = Expected(kinds=schema.encoder.kinds, literal=schema.literal, styles=schema.styles)
    reader = NamedReader(path, first, keys, columns._replace(roles=roles), expected)
    owners = LogOwners(path, first, keys.section, user_column, bool, is_quiet=True)
    needed = _masks(path, first, codecs)
    read = reader.read(owners.checked(rows, needs_users=False), owners)
    log, order = reader.in_order(read)
    inputs = schema.inputs(log.cells(), len(log), set())
    stacked = history_rows(log.continues(), schema.history)[back := np.argsort(order)]
    masks = log.steps["mask"][back] if needed else None
    if masks is not None and not masks.any(1).all():
        raise UserError(f"{path}, row {masks.any(1).argmin()} (from 0): {NONE_LEGAL}")
    return inputs[stacked].reshape(len(log), -1), masks


def _masks(path: TableSource, first: Row, codecs: Codecs) -> list[str]:
    """Return the file's mask columns, which an agent that appends masks needs."""
    codec, actions = codecs.observations, codecs.actions
    columns = mask_columns(path, first, actions.count) if actions.is_discrete else []
    if codec.appends_mask and not columns:
        raise UserError(
            f"the agent was trained with action masks, so {path} needs the columns {MASK}_0 to "
            f"{MASK}_{codec.mask_size - 1}"
        )
    return columns


def _chunks(
    path: TableSource, first: Row, rows: Iterator[Row], codecs: Codecs
) -> Iterator[tuple[list[Row], Array | None]]:
    columns = _masks(path, first, codecs)
    size = max(1, min(ROWS_PER_CHUNK, ROWS_PER_CHUNK * 32 // len(first.cells)))
    while chunk := list(itertools.islice(rows, size)):
        yield chunk, _read_masks(chunk, columns)


def _read_masks(rows: list[Row], columns: list[str]) -> Array | None:
    return np.array([read_masks(row, columns) for row in rows]) if columns else None


def _with_a_legal_action(
    rows: list[Row], seen: Array, masks: Array | None, codecs: Codecs
) -> Chunk:
    codec = codecs.observations
    given = [] if masks is None else [masks]
    given += [seen[:, codec.mask] != 0] if codec.mask and not codec.appends_mask else []
    if given and not (is_free := np.all(given, 0).any(1)).all():
        raise UserError(f"{rows[int(is_free.argmin())].where}: {NONE_LEGAL}")
    return seen, masks
