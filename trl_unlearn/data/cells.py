"""Collects one column's cells, and infers whether the column is numeric or text."""

import datetime
import math
import re
from array import array
from typing import Any

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.table import FLAGS, fold
from trl_unlearn.data.numbers import LARGEST_FEATURE, DecimalMarks, as_number

MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?", "-", "--", ".", "\\n"}
ISO_DATE = re.compile(r"\d{4}([-/])\d\d\1\d\d(?!\d)")
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
FORMATTED_NUMBER = re.compile(
    rf"""
    [-+(\u2212]?[$€£¥]?\s?-?\d[\d.,'\u2019\s]*[%$€£¥]?\)?
    | \d+[-/.]\d+[-/.]\d+.* | \d+:\d\d.*
    | \d+[-\s]{MONTH}[-\s,]+\d+.* | {MONTH}\s\d+,?\s\d+.*
    """,
    re.VERBOSE | re.IGNORECASE,
)
FEW_WORDS, MANY_NUMBERS = 5, 5
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def _days(text: str) -> float | None:
    """Return the days since 1970 of an ISO date, or None for any other text."""
    if not ISO_DATE.match(text):
        return None
    try:
        moment = datetime.datetime.fromisoformat(text.replace("/", "-"))
    except ValueError:
        return None
    since = moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - EPOCH
    return since / datetime.timedelta(days=1)


class Cells:
    """One column's cells as they are read. With `literal`, even 007 and NA stay as text."""

    def __init__(self, name: str, literal: bool = False) -> None:
        self.marks, self._name, self._literal = DecimalMarks(), name, literal
        self._numbers = array("d")
        self._text_rows, self._text_codes = array("q"), array("q")
        self._texts: dict[str, int] = {}
        # Rows that lack this column are stored as gaps, a position and a size, until the end.
        self._gap_places, self._gap_sizes, self._left_out = array("q"), array("q"), 0
        # The location and value of the first non-numeric cell, and of the first oversized one.
        self._faults: dict[str, tuple[str, Any]] = {}

    def pad(self, rows: int) -> None:
        """Extend the column to `rows` with missing cells, since a JSON row may omit a key."""
        if size := rows - len(self._numbers) - self._left_out:
            self._gap_places.append(len(self._numbers))
            self._gap_sizes.append(size)
            self._left_out += size

    def _padded(self, column: Array, gap: float | str) -> Array:
        return np.insert(column, np.repeat(self._gap_places, self._gap_sizes), gap)

    def add(self, cell: Any, where: str) -> None:
        if self._literal and isinstance(cell, str | int):
            self._numbers.append(self._text(str(cell).strip()))
            return
        if cell is True or cell is False:
            number = self._other(str(cell).lower(), where)
        elif (plain := as_number(cell)) is None:
            number = self._other(cell, where)
        else:
            number = plain
            self.marks.note(cell, where, self._name)
        if abs(number) > LARGEST_FEATURE:
            self._faults.setdefault("large", (where, cell))
        self._numbers.append(number)

    def _other(self, cell: Any, where: str) -> float:
        if isinstance(cell, int):  # Too large for a float.
            return math.inf
        if isinstance(cell, list | dict | tuple):
            raise UserError(
                f"{where}, column {self._name!r}: a cell should be one number or text, not a "
                f"{type(cell).__name__}; give each part a column, or list it in data.ignore"
            )
        text = "" if cell is None else str(cell).strip()
        if text not in self._texts:
            if text.casefold() in MISSING:
                return math.nan
            if (days := _days(text)) is not None:
                return days
            if text.casefold() not in FLAGS:
                self._faults.setdefault("text", (where, text))
        return self._text(text)

    def _text(self, text: str) -> float:
        self._text_rows.append(len(self._numbers))
        self._text_codes.append(self._texts.setdefault(text, len(self._texts)))
        return math.nan

    def looks_like_text(self) -> bool:
        """Guess whether this is text. A typo, a currency sign or a few words are not enough."""
        counts = np.bincount(np.asarray(self._text_codes), minlength=len(self._texts))
        is_word = np.array(
            [len(text) > 40 or not FORMATTED_NUMBER.fullmatch(text) for text in self._texts], bool
        )
        numbers = np.asarray(self._numbers)[~np.isnan(self._numbers)]
        if is_word.sum() <= FEW_WORDS and len(np.unique(numbers)) > MANY_NUMBERS:
            return False
        return bool(2 * counts[is_word].sum() > counts.sum() + len(numbers))

    def numbers(self, remedy: str) -> Array:
        if "large" in self._faults:
            where, cell = self._faults["large"]
            raise UserError(
                f"{where}, column {self._name!r}: {cell!r:.40} is not within "
                f"±{LARGEST_FEATURE:g}{remedy}"
            )
        if "text" in self._faults:
            where, cell = self._faults["text"]
            raise UserError(
                f"{where}, column {self._name!r}: {cell!r:.40} is not a plain number, a YYYY-MM-DD "
                f"date or an empty cell{remedy}"
            )
        column = np.array(self._numbers)
        flags = np.array([float(FLAGS[text.casefold()]) for text in self._texts])
        column[np.asarray(self._text_rows)] = flags[np.asarray(self._text_codes)]
        return self._padded(column, math.nan)

    def texts(self) -> Array:
        numbers, which = np.unique(self._numbers, return_inverse=True)
        column = np.array(list(map(fold, numbers)), object)[which]
        texts = np.array(list(self._texts), object)
        column[np.asarray(self._text_rows)] = texts[np.asarray(self._text_codes)]
        return self._padded(column, "")
