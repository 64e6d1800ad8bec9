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
from trl_unlearn.data.numbers import LARGEST_FEATURE
from trl_unlearn.data.opening import require_size
from trl_unlearn.data.tables import column_name

# A damaged header may claim any size, and zipfile raises RuntimeError for a password.
DAMAGE = (EOFError, MemoryError, OSError, RuntimeError, TokenError, ValueError)


def is_npz(source: TableSource) -> bool:
    return len(source.paths) == 1 and Path(source).suffix.lower() == ".npz"


def read_arrays(path: TableSource, names: set[str] | None = None) -> dict[str, Array]:
    """Read the arrays in `names` that the file has, or all of them by default."""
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


def array_names(path: TableSource) -> list[str]:
    """List the arrays of a file that `read_arrays` has read."""
    with zipfile.ZipFile(path) as archive:
        return [column_name(name.removesuffix(".npy")) for name in archive.namelist()]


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
