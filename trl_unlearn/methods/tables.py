"""A base for methods in other packages that learn from a table of numbers, with a row's owner."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from trl_unlearn.configs.common import DataPath, SomeConfig, TableKeys
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import UserFilter
from trl_unlearn.core.table import Table, is_missing, is_text
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.features import ColumnLayout, read_features
from trl_unlearn.data.ids import check_files
from trl_unlearn.data.stored import load_table, save_table
from trl_unlearn.data.tables import column_name
from trl_unlearn.methods.base import Context, InputCopy, Method, StoredRun, UserFile
from trl_unlearn.methods.splits import require_a_copy
from trl_unlearn.store.opening import read_model, require_file
from trl_unlearn.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


class TableSection(TableKeys):
    """The keys under `data` of a `TableMethod`."""

    path: DataPath | None = None
    """The table: a CSV, JSON, Parquet or NPZ file."""
    target: str = "target"
    """The column to predict. All others but the ids are features."""
    user_column: str | None = "user_id"
    """The column that says whose each row is. Null says that the file has no ids."""
    ignore: list[str] = Field(default_factory=list)
    """Columns that are not features."""


class NumericRows(NamedTuple):
    """A table's `features` `[n, columns]` and `target` `[n]`, in float32."""

    columns: list[str]
    features: Tensor
    target: Tensor


class TableMethod(Method[SomeConfig]):
    """Reads `data.path`, checks its ids, and keeps a copy from which `forget` can retrain."""

    def training_rows(
        self, context: Context[SomeConfig]
    ) -> tuple[NumericRows, Callable[[RunFolder], None]]:
        """Return the rows of those who are not excluded, and what saves them in a seed's folder."""
        folder, data = context.folder, context.config.value_of("data")
        if not isinstance(data, TableSection):
            raise UserError("the config of a TableMethod needs a TableSection as its `data`")
        if folder and (folder.rows("train").exists() or folder.model.exists()):
            table = load_table(require_file(folder.rows("train")))
        else:
            table = _read_training_file(data, context.user_filter)

        def save(folder: RunFolder) -> None:
            folder.make_private()
            save_table(folder.rows("train"), table)

        return _numeric(table, "data.path", context.device), save

    def rows_to_score(self, run: StoredRun[SomeConfig], file: TableSource | None) -> NumericRows:
        """Return a file's rows, with the columns in the order of training."""
        if file is None:
            raise UserError(f"give a file of rows to score {run.folder.path} on, with --data")
        folder = run.seeds()[0].folder
        columns, copy = read_model(folder, tensors=False)["columns"], folder.rows("train")
        styles = load_table(copy).column_styles() if copy.exists() else {}
        target = column_name(run.config.value_of("data.target"))
        layout = ColumnLayout(target, kinds=dict.fromkeys([*columns, target], False), styles=styles)
        return _numeric(read_features(file, layout), file, run.device)

    def users(self, run: StoredRun[SomeConfig], asked: frozenset[str]) -> Iterator[UserFile]:
        require_a_copy(run.folder, run.folder.rows("train"))
        table = load_table(run.folder.rows("train"))
        yield UserFile("data.path", Counter(table.users), table.is_named)

    def copy_inputs(self, run: StoredRun[SomeConfig], to: InputCopy) -> None:
        table = load_table(run.folder.rows("train"))
        save_table(to.folder.rows("train"), table.take(table.owned_by(to.user_filter)))


def _read_training_file(data: TableSection, user_filter: UserFilter) -> Table:
    if data.path is None:
        raise UserError("set data.path to the table to train on")
    ids = data.user_column and column_name(data.user_column)
    layout = ColumnLayout(
        column_name(data.target), ids, ignore=[*map(column_name, data.ignore)], seeks_users=True
    )
    table = read_features(data.table(data.path), layout)
    if ids and not table.is_named:
        logger.warning("%s has no column %r, so `forget` needs --by-row", data.path, ids)
    check_files({str(data.path): set(table.users)}, user_filter, table.is_named, data.user_column)
    return table.take(table.owned_by(user_filter))


def _numeric(table: Table, source: object, device: torch.device) -> NumericRows:
    if not len(table):
        raise UserError("no row would be left to learn from")
    for name, column in [*table.columns.items(), ("the target", table.target)]:
        if is_text(column) or is_missing(column).any():
            raise UserError(
                f"{source}: {name} should have a number in every row, or be in data.ignore"
            )
    features = np.column_stack(list(table.columns.values()))[table.index[:, 0]]
    tensors = (
        torch.tensor(each, dtype=torch.float32, device=device) for each in (features, table.target)
    )
    return NumericRows(list(table.columns), *tensors)
