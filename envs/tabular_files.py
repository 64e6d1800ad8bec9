"""Loads a tabular environment from an NPZ file."""

import functools
from pathlib import Path

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.arrays import as_features, read_arrays
from trl_unlearn.data.tables import column_name
from trl_unlearn.envs.tabular import Tables, TabularMdp

# Each array's name, and the one that ICU-Sepsis gives it.
NAMES = {"transitions": "tx_mat", "rewards": "r_mat", "start": "d_0"}


def tabular_mdp(
    path: str, horizon: int = 100, features: str | None = None, render_mode: str | None = None
) -> TabularMdp:
    """Load the MDP at `path`. `features` names an array whose rows are the states' observations."""
    file = Path(path).expanduser().resolve()
    tables, rows = _read(file, file.stat().st_mtime_ns, features and column_name(features))
    return TabularMdp(tables, horizon, rows, render_mode)


@functools.lru_cache(maxsize=1)  # A run makes many copies of one task.
def _read(path: Path, _modified: int, features: str | None) -> tuple[Tables, Array | None]:
    arrays = read_arrays(
        TableSource.of(path), {*NAMES, *NAMES.values(), "terminal", features or ""}
    )
    for name, other in (NAMES | ({features: features} if features else {})).items():
        if name not in arrays and other not in arrays:
            raise ValueError(f"{path} has no array {name!r}")
    found = (arrays[name if name in arrays else other] for name, other in NAMES.items())
    transitions, rewards, start = found
    rows = _observations(arrays[features], f"{path}, {features}") if features else None
    return Tables(transitions, rewards, start, arrays.get("terminal")), rows


def _observations(features: Array, what: str) -> Array:
    """Return the features in float32, unless that would blur a column, as it does a timestamp."""
    rounded, exact = as_features(features, what), features.astype(np.float64)
    spread = np.ptp(exact, axis=0)
    is_blurred = (np.abs(rounded - exact).max(0) > 1e-4 * spread) & (spread > 0)
    return exact if is_blurred.any() else rounded
