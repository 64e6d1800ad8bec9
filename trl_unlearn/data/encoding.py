"""Encodes a table's cells as numbers, by a code for each column that is plain JSON."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.personal import ANYONES, CROWD
from trl_unlearn.core.table import (
    TARGET,
    WHOLE,
    Table,
    digests,
    distinct,
    fingerprints,
    fold,
    is_missing,
)
from trl_unlearn.ops.outliers import name_cells

logger = logging.getLogger(__name__)

Code = dict[str, Any]
# For each column, how many rows or people have each of its categories.
Counts = dict[str, list[int]]

WORD_BUCKETS = 128
TARGET_BUCKETS = 64
# From a sum over two people's rows, each of them can work out the other's.
MOST_EXPOSED = 2


@dataclass(frozen=True)
class Encoder:
    """The code of each column and of the target: a `number`, `category`, `words` or `vote`.

    A code `is_personal` if it lists a category, or has a scale, of fewer than `CROWD` people. A
    number more than its `reach` of spreads below or above the centre is an outlier, and reads as
    the centre. If the code `marks_outliers`, one more input is -1 or 1 there. `styles` is
    the training rows' `Table.column_styles`.
    """

    columns: dict[str, Code]
    target: Code
    styles: dict[str, list[str]] = field(default_factory=dict)

    @property
    def kinds(self) -> dict[str, bool]:
        return {name: code["kind"] != "number" for name, code in self.columns.items()}

    @property
    def width(self) -> int:
        return sum(map(_width, self.columns.values()))

    @property
    def learned(self) -> list[str]:
        """What these codes took from the rows."""
        codes = self.columns.values()
        found = {
            "scaling": any(each.get("is_scaled") for each in (*codes, self.target)),
            "which columns have missing cells": any(each.get("marks_missing") for each in codes),
            "categories": any(each["kind"] == "category" for each in codes),
            "which columns are free text": any(each["kind"] == "words" for each in codes),
            "how numbers and dates are written": any(
                {*each} - {WHOLE, "date"} for each in self.styles.values()
            ),
            "class names": self.target["kind"] == "category",
        }
        return [name for name, is_so in found.items() if is_so]

    @property
    def classes(self) -> list[str]:
        names = enumerate(self.target.get("names", ()))
        return [f"(forgotten {at})" if name is None else name for at, name in names]

    @property
    def is_number(self) -> Array:
        """Which inputs are a column's numbers, and not marks or words."""
        codes = self.columns.values()
        return np.array(
            [not at and code["kind"] == "number" for code in codes for at in range(_width(code))]
        )

    @property
    def remarks(self) -> list[str]:
        """Warnings about the columns that are read in a way that a user may not expect."""
        tests: dict[str, Callable[[Code], object]] = {
            "have missing cells, which are marked as such": lambda code: code.get("marks_missing"),
            "are constant": lambda code: code.get("factor") == 0,
            "are read as free text": lambda code: code["kind"] == "words",
        }
        found = {
            what: [name for name, code in self.columns.items() if test(code)]
            for what, test in tests.items()
        }
        return [
            f"these columns {what}: {', '.join(map(repr, names)):.200}"
            for what, names in found.items()
            if names
        ]

    def inputs(self, table: Table, warn: bool = False) -> Array:
        """Encode each entry of the table's columns as a row of `width` numbers."""
        for remark in self.novelties(table) if warn else ():
            logger.warning("%s", remark)
        inputs, start = np.zeros((len(next(iter(table.columns.values()))), self.width)), 0
        for name, code in self.columns.items():
            _encode(code, table.columns[name], inputs[:, start : (start := start + _width(code))])
        return inputs

    def novelties(self, table: Table) -> list[str]:
        """Describe the categories and gaps of a later table that training did not have."""
        found = {name: _novelty(code, table.columns[name]) for name, code in self.columns.items()}
        return [f"column {name!r} has {what}" for name, what in found.items() if what]

    def outliers(self, table: Table, *, in_target: bool = False, first_row: int = 0) -> list[str]:
        """Name the outliers of each column, or else those of the target."""
        found = [
            (f"column {name!r} has outliers, which are read as missing", code, table.columns[name])
            for name, code in self.columns.items()
            if "reach" in code and not in_target
        ]
        found = [(what, code, column[table.index]) for what, code, column in found]
        if in_target and "reach" in self.target:
            what = "the target has outliers, whose rows are left out"
            found = [(what, self.target, table.target[:, None])]
        return [
            f"{what}: {name_cells(cells, is_outlier, first_row)}"
            for what, code, cells in found
            if (is_outlier := sides(code, cells) != 0).any()
        ]

    def usable(self, table: Table) -> Table:
        """Return the rows whose target is no outlier."""
        if "reach" not in self.target:
            return table
        return table.take(sides(self.target, table.target) == 0)

    def targets(self, table: Table) -> Array:
        """Return the encoded targets, with -1 for a class that is not listed."""
        code = self.target
        if code["kind"] == "vote":
            return np.ones(len(table))
        if code["kind"] == "number":
            scaled: Array = (table.target - code["centre"]) * code["factor"]
            return scaled
        return places_in(code, table.target).astype(float)

    def _listed(self) -> dict[str, Code]:
        codes = self.columns | {TARGET: self.target}
        return {name: code for name, code in codes.items() if code["kind"] == "category"}

    def counts(self, table: Table) -> Counts:
        """Count the rows in each category."""
        return self._counted(table, lambda: np.arange(len(table)))

    def target_buckets(self, table: Table) -> list[int]:
        """Count a numeric target's values by their hash, to know without rows that they vary."""
        if self.target["kind"] != "number":
            return []
        buckets = (fingerprints([table.target]) % TARGET_BUCKETS).astype(np.int64)
        return list(map(int, np.bincount(buckets, minlength=TARGET_BUCKETS)))

    def holders(self, table: Table) -> Counts:
        """Count the people in each category."""
        return self._counted(table, lambda: owners_of(table))

    def _counted(self, table: Table, number_rows: Callable[[], Array]) -> Counts:
        """Count each category's rows. Those with the same number count once."""
        columns, listed, counts = table.columns | {TARGET: table.target}, self._listed(), {}
        numbers = number_rows() if listed else np.zeros(0)
        for name, code in listed.items():
            places, width = places_in(code, columns[name]), _width(code)
            pairs = np.unique((numbers * width + places)[places >= 0])
            counts[name] = np.bincount(pairs % max(width, 1), minlength=width).tolist()
        return counts

    def marked(self, holders: Counts) -> "Encoder":
        """Mark each list of categories as personal or not, by how many people have each."""
        codes = self.columns | {TARGET: self.target}
        for name, code in self._listed().items():
            held = zip(code["values"], holders[name], strict=True)
            is_rare = any(count < CROWD and value not in ANYONES for value, count in held)
            plain = {key: each for key, each in code.items() if key != "is_personal"}
            codes[name] = plain | ({"is_personal": True} if is_rare else {})
        target = codes.pop(TARGET)
        return Encoder(codes, target, self.styles)

    def only(self, counts: Counts) -> "Encoder":
        """Blank the name of each category that has no row in `counts`. It keeps its place."""
        codes = self.columns | {TARGET: self.target}
        for name, code in self._listed().items():
            if name == TARGET and code["values"] == ["0", "1"]:
                continue  # Training lists both of these, even if no row has one.
            codes[name] = dict(code)
            for key in code.keys() & {"values", "names"}:
                counted = zip(code[key], counts[name], strict=True)
                codes[name][key] = [each if count else None for each, count in counted]
        target = codes.pop(TARGET)
        return Encoder(codes, target, self.styles)

    @property
    def unused(self) -> Array:
        """Which inputs are those of categories with a blanked name."""
        marks = (code.get("values") or [""] * _width(code) for code in self.columns.values())
        return np.array([each is None for column in marks for each in column], bool)


def owners_of(table: Table) -> Array:
    """Number each row's person."""
    return distinct(np.array(table.users, object))[1]


def shift_of(code: Code) -> float:
    """Return the input that a number at the centre gives."""
    return float(code["centre"] * code["factor"]) if code.get("keeps_zero") else 0.0


def sides(code: Code, cells: Array) -> Array:
    """Return -1 for each number that is an outlier below, 1 for one above, and 0 for the rest."""
    if "reach" not in code:
        return np.zeros(cells.shape)
    (below, above), scaled = code["reach"], (cells - code["centre"]) * code["factor"]
    side: Array = (scaled > above).astype(float) - (scaled < -below)
    return side


def _width(code: Code) -> int:
    if code["kind"] == "number":
        return int(1 + code["marks_missing"] + code.get("marks_outliers", False))
    return WORD_BUCKETS if code["kind"] == "words" else len(code["values"])


def places_in(code: Code, column: Array) -> Array:
    """Return each cell's place in the code's list, or -1."""
    places = {value: at for at, value in enumerate(code["values"])}
    cells, which = distinct(column)
    return np.array([places.get(fold(cell), -1) for cell in cells], np.int64)[which]


def _encode(code: Code, column: Array, out: Array) -> None:
    """Write a column's inputs to `out`."""
    if code["kind"] == "words":
        cells, which = distinct(column)
        out[:] = np.array([_bag_of_words(cell) for cell in cells]).reshape(-1, WORD_BUCKETS)[which]
    elif code["kind"] == "category":
        places = places_in(code, column)
        listed = np.flatnonzero(places >= 0)
        out[listed, places[listed]] = 1
    else:
        missing, side = is_missing(column), sides(code, column)
        out[:, 0] = np.where(missing | (side != 0), 0, (column - code["centre"]) * code["factor"])
        out[:, 0] += shift_of(code)
        if code.get("marks_outliers"):
            out[:, -1] = side
        if code["marks_missing"]:
            out[:, 1] = missing


def _novelty(code: Code, column: Array) -> str:
    if code["kind"] == "category" and (places := places_in(code, column)).min(initial=0) < 0:
        return f"categories that the model does not know, such as {column[places.argmin()]!r:.40}"
    if code["kind"] == "number" and not code["marks_missing"] and is_missing(column).any():
        return f"missing cells, which training had none of: they read as {code['centre']:.6g}"
    return ""


def _bag_of_words(text: str) -> Array:
    """Hash a text to a vector. Each word adds ±1 to two buckets, so no word is stored."""
    hashes, bag = digests(set(re.findall(r"\w+", fold(text)))), np.zeros(WORD_BUCKETS)
    for bits in (hashes >> np.uint64(32), hashes & np.uint64(2**32 - 1)):
        signed = bits.astype(np.int64)
        np.add.at(bag, signed // 2 % WORD_BUCKETS, signed % 2 * 2 - 1)
    return bag / max(1.0, float(np.linalg.norm(bag)))
