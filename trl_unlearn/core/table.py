"""An in-memory table of features and targets, with each row's user and fingerprint."""

import hashlib
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trl_unlearn.core.interfaces import Array

BITS = 36  # Of a float's mantissa, in a fingerprint.
FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
# The name under which the target is listed beside the columns.
TARGET = ""
WHOLE, STYLE_SEPARATOR = "whole", "|"


@dataclass(frozen=True)
class Table:
    """Labelled rows. A column holds float64 (NaN if missing) or strings ("" if missing).

    `index` maps rows to entries of the columns: `[n, 1]`, or `[n, 2]` for a vote's winner and
    loser. `prints` are fingerprints, equal for rows with equal contents. If `is_named` is False,
    `users` holds row numbers instead of ids. `styles` says how each row's cell was written, as in
    `decimal comma|unit kg`, for those columns that are more than plain numbers.
    """

    columns: dict[str, Array]
    index: Array
    target: Array
    users: list[str]
    prints: Array
    is_named: bool
    styles: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def kinds(self) -> dict[str, bool]:
        """Whether each column is text."""
        return {name: is_text(column) for name, column in self.columns.items()}

    @property
    def has_target(self) -> Array:
        return ~is_missing(self.target)

    def column_styles(self) -> dict[str, list[str]]:
        """List each column's styles, so that a later file can be read in the same way.

        A column of plain whole numbers is marked as that, since it leaves 12.000 ambiguous.
        """
        found = {}
        for name, column in (self.columns | {TARGET: self.target}).items():
            if name in self.styles:
                styles = STYLE_SEPARATOR.join(set(self.styles[name])).split(STYLE_SEPARATOR)
                found[name] = sorted(set(styles) - {""})
            if not is_text(column) and not (np.floor(column) < column).any():
                found[name] = [*found.get(name, ()), WHOLE]
        return found

    def owned_by(self, belongs: Callable[[str], bool]) -> Array:
        return np.fromiter(map(belongs, self.users), bool, len(self))

    def chunks(self, size: int) -> Iterator["Table"]:
        """Yield the rows in order, `size` at a time and without styles. There is at least one."""
        if len(self) <= size:
            yield self
            return
        for rows in (slice(start, start + size) for start in range(0, len(self), size)):
            index = self.index[rows]
            columns = {name: column[index.ravel()] for name, column in self.columns.items()}
            own = np.arange(index.size).reshape(index.shape)
            yield Table(
                columns, own, self.target[rows], self.users[rows], self.prints[rows], self.is_named
            )

    def take(self, stays: Array) -> "Table":
        """Keep the rows in a boolean mask, leaving no trace of the others."""
        if stays.all():
            return self
        # Entries are ordered by first use, as they would be in a file of these rows alone.
        used, firsts = np.unique(self.index[stays], return_index=True)
        used, places = used[np.argsort(firsts)], np.zeros(self.index.max() + 1, np.int64)
        places[used] = np.arange(len(used))
        return Table(
            {name: column[used] for name, column in self.columns.items()},
            places[self.index[stays]],
            self.target[stays],
            list(itertools.compress(self.users, stays.tolist())),
            self.prints[stays],
            self.is_named,
            {name: own for name, each in self.styles.items() if any(own := each[stays])},
        )


def plain_table(columns: dict[str, Array], target: Array, users: list[str] | None = None) -> Table:
    """Build a table with one row for each entry of the columns."""
    prints = fingerprints([*(columns[name] for name in sorted(columns)), target])
    named = list(map(str, range(len(target)))) if users is None else users
    return Table(columns, np.arange(len(target))[:, None], target, named, prints, users is not None)


def is_text(column: Array) -> bool:
    return column.dtype.kind == "O"


def is_missing(column: Array) -> Array:
    return column == "" if is_text(column) else np.isnan(column)


def spell(number: float) -> str:
    return repr(float(number) + 0.0).removesuffix(".0")


def fold(cell: Any) -> str:
    """Normalise a cell to its category, so that `Yes`, `TRUE` and `1` are the same."""
    if not isinstance(cell, str):
        return "" if np.isnan(cell) else spell(cell)
    plain = " ".join(unicodedata.normalize("NFC", cell).casefold().split())
    return FLAGS.get(plain, plain)


def distinct(column: Array) -> tuple[list[Any], Array]:
    """Return a column's distinct values, and each cell's index into them."""
    if not is_text(column):
        values, which = np.unique(column, return_inverse=True)
        return values.tolist(), which
    places: dict[str, int] = {}
    found = (places.setdefault(cell, len(places)) for cell in column)
    which = np.fromiter(found, np.int64, len(column))
    return list(places), which


def digests(texts: Iterable[str]) -> Array:
    encoded = (text.encode(errors="surrogatepass") for text in texts)
    joined = b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in encoded)
    return np.frombuffer(joined, "<u8")


def mix(state: Array, more: Array) -> Array:
    """Hash two arrays of 64-bit words into one, with SplitMix64's constants."""
    state = (state ^ more) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state


def fingerprints(columns: list[Array]) -> Array:
    """Hash each row. Floats count to 11 digits, so that a spreadsheet's rounding is harmless."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        if is_text(column):
            values, which = distinct(column)
            words = digests(map(fold, values))[which]
        else:
            parts, powers = np.frexp(exact := np.nan_to_num(column, nan=np.inf))
            rounded = np.ldexp(np.round(parts * 2**BITS), powers - BITS)
            words = (np.where(powers > BITS, exact, rounded) + 0.0).view(np.uint64)
        state = mix(state, words)
    return state


def numbered(prints: Array) -> Array:
    """Make equal fingerprints distinct, by hashing in how many came before each."""
    order = np.argsort(prints, kind="stable")
    earlier = np.empty(len(prints), np.uint64)
    earlier[order] = np.arange(len(prints)) - np.searchsorted(prints[order], prints[order])
    return mix(prints, earlier)


def find(prints: Array, among: Array) -> Array:
    """Return each fingerprint's index in `among`, or -1. A repeated row needs as many matches."""
    places = {each: at for at, each in enumerate(numbered(among).tolist())}
    return np.array([places.get(each, -1) for each in numbered(prints).tolist()], np.int64)


def sample_of(table: Table, size: int, seed: int) -> Table:
    """Sample `size` rows by a hash of their contents, so that erasing others changes nothing."""
    if len(table) <= size:
        return table
    ranks = mix(numbered(table.prints), np.full(1, seed, np.uint64))
    return table.take(ranks <= np.partition(ranks, size - 1)[size - 1])
