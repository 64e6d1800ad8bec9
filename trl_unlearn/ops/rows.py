"""Helpers on the rows of a 2-D array: deduplication, lookup, subsampling and spread."""

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.scaling import centre_and_spread

# A standardised number is clipped to this many deviations, and so is a placeholder.
LIMIT = 10.0


def _keys(rows: Array) -> Array:
    whole = np.ascontiguousarray(rows)
    return whole.view(f"V{whole.itemsize * whole.shape[1]}")[:, 0]


def distinct(rows: Array) -> tuple[Array, Array]:
    """Return the distinct rows, sorted as `find` needs, and each row's index into them."""
    _, first, which = np.unique(_keys(rows), return_index=True, return_inverse=True)
    return rows[first], which


def distinct_by_value(rows: Array) -> tuple[Array, Array]:
    """Return what `distinct` does, but sorted by value: the order of bytes depends on units."""
    unique, which = distinct(rows)
    order = np.lexsort(unique.T)
    return unique[order], order.argsort()[which]


def find(known: Array, rows: Array) -> Array:
    """Return each row's index in `known`, or `len(known)` if it is absent."""
    keys, wanted = _keys(known), _keys(rows.astype(known.dtype, copy=False))
    places = np.searchsorted(keys, wanted)
    return np.where(keys[np.minimum(places, len(keys) - 1)] == wanted, places, len(keys))


def thinned(count: int, most: int) -> slice:
    """Return a slice that takes at most `most` of `count` rows, evenly spaced."""
    return slice(None, None, max(1, -(-count // most)))


def centres_and_spreads(rows: Array, counted: Array | None = None) -> Array:
    """Return `centre_and_spread` of each column's `counted` cells, or of all: `[2, columns]`."""
    columns = rows.T if counted is None else map(np.compress, counted.T, rows.T)
    return np.array([centre_and_spread(own) if len(own) else (0.0, 0.0) for own in columns]).T


def deviations(rows: Array) -> Array:
    """Return each column's standard deviation, or 1 for a constant column.

    It suits categories, which have no units, and runs without `standardise`.
    """
    spread = rows.std(0, dtype=float)
    return np.where(spread > 1e-6 * np.abs(rows).max(0) + 1e-30, spread, 1.0)
