"""Reads and validates the arrays of an NPZ file."""

import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.headers import column_name
from trl_unlearn.data.numbers import LARGEST_FEATURE
from trl_unlearn.data.opening import require_size
from trl_unlearn.data.table_files import (
    TableFile,
    files_to_read,
    find_files,
    hub_name,
    is_at_hand,
    kind_of,
)

# A damaged header may claim any size, and zipfile raises RuntimeError for a password.
DAMAGE = (EOFError, MemoryError, OSError, RuntimeError, TokenError, ValueError)


def is_npz(source: TableSource) -> bool:
    """Return whether a table is in NPZ files, and not in rows."""
    if not source.paths or hub_name(source):
        return False
    if all(each.lower().endswith(".npz") for each in source.paths):
        return True
    return is_at_hand(source) and all(kind_of(each.path) == "npz" for each in find_files(source)[0])


def read_arrays(source: TableSource, names: set[str] | None = None) -> dict[str, Array]:
    """Read the arrays in `names`, or all of them by default. Several files' are joined by rows."""
    files = files_to_read(source)
    first, *others = parts = [_with_folder_cells(each, names) for each in files]
    for file, part in zip(files, parts, strict=True):
        if _layout(part) != _layout(first) or (others and not all(map(np.ndim, part.values()))):
            raise UserError(f"{file.path} and {files[0].path} need the same arrays, of one width")
    if others and any(len({len(each) for each in part.values()}) > 1 for part in parts):
        raise UserError(f"in each file of {source}, the arrays need the same number of rows")
    return (
        {name: np.concatenate([each[name] for each in parts]) for name in first}
        if others
        else first
    )


def arrays_of_each_file(
    source: TableSource, names: set[str] | None = None
) -> dict[Path, dict[str, Array]]:
    return {each.path: _with_folder_cells(each, names) for each in files_to_read(source)}


def _layout(arrays: dict[str, Array]) -> dict[str, tuple[object, bool]]:
    return {name: (each.shape[1:], each.dtype.kind in "biuf") for name, each in arrays.items()}


def _with_folder_cells(file: TableFile, names: set[str] | None) -> dict[str, Array]:
    arrays = _read_file(file.path, names)
    rows = next((each.shape[:1] for each in arrays.values()), (0,))
    cells = {column_name(key): value or "" for key, value in file.folder_cells.items()}
    wanted = (name for name in cells if names is None or name in names)
    return {name: np.full(rows, cells[name]) for name in wanted} | arrays


def _read_file(path: Path, names: set[str] | None) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(member.file_size for member in archive.infolist()))
        found: dict[str, Array] = {}
        with np.load(path, allow_pickle=False) as arrays:
            for key in arrays:
                if (name := column_name(key)) in found:
                    raise ValueError(f"it has two arrays {name!r}")
                if names is None or name in names:
                    found[name] = arrays[key]
                    if not isinstance(found[name], np.ndarray):
                        raise ValueError(f"{key!r} in it is not an array")
        return found
    except UserError:
        raise
    except (*DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        if "allow_pickle" in str(error):
            cause = "it has an array of Python objects; save texts with .astype(str)"
        raise UserError(f"cannot read {path}: {cause}") from error


def array_names(source: TableSource) -> list[str]:
    """List the arrays of a file that `read_arrays` has read."""
    first = find_files(source)[0][0]
    with zipfile.ZipFile(first.path) as archive:
        names = [*first.folder_cells, *archive.namelist()]
    return [column_name(name.removesuffix(".npy")) for name in names]


def as_features(
    values: Any, what: str, width: int | None = None, *, precise: bool = False
) -> Array:
    """Validate features, and return them as `[n, d]`. `what` names them in errors.

    They become float32 or, if `precise` and their type needs it, float64.
    """
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise UserError(f"{what} should be an [n, d] array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise UserError(f"{what} should hold numbers, not {array.dtype}")
    if array.ndim != 2 or not array.shape[1] or width not in (None, array.shape[1]):
        raise UserError(
            f"{what} should have the shape [n, {width or 'd'}], not {list(array.shape)}"
        )
    largest = np.maximum(array.max(1).astype(float), -array.min(1).astype(float))
    if not (is_valid := largest <= LARGEST_FEATURE).all():
        row = int(is_valid.argmin())
        column = int((np.abs(array[row].astype(float)) <= LARGEST_FEATURE).argmin())
        raise UserError(
            f"{what}, row {row}, column {column} (from 0): {array[row, column]} is not a "
            f"number within ±{LARGEST_FEATURE:g}"
        )
    is_wide = precise and not np.can_cast(array.dtype, np.float32)
    return np.ascontiguousarray(array, dtype=np.float64 if is_wide else np.float32)
