"""Collects one column's cells, and reads them as numbers, dates or text."""

import logging
import math
import re
from array import array
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.table import FLAGS, STYLE_SEPARATOR, fold
from trl_unlearn.data.conventions import (
    COMMA,
    DAY_FIRST,
    MONTH_FIRST,
    OPPOSITE,
    POINT,
    SETTINGS,
    FileEvidence,
    Form,
    settle,
    shown_by,
)
from trl_unlearn.data.dates import iso_days, iso_text, read_date
from trl_unlearn.data.numbers import (
    FRACTIONS,
    GAP,
    INTEGER,
    LARGEST_FEATURE,
    THOUSANDS,
    TYPED,
    ZERO,
    as_number,
    form_of,
    read_amount,
)

logger = logging.getLogger(__name__)

MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?", "-", "--", ".", "\\n"}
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
LONGEST_VALUE = 64
# A form's number fits in a byte. Only a column of codes, such as 12ab, has so many units.
MOST_FORMS = 200
ISO, FLAG, UNREAD, WORD = Form("date"), Form("flag"), Form("unread"), Form("word")
# Short names of the usual forms, which are quicker to look up.
SHAPES = {ISO: "iso", TYPED: "typed", ZERO: "0", INTEGER: "1"} | {
    form: mark + "000" * form.is_ambiguous for mark, forms in FRACTIONS.items() for form in forms
}
NUMBERS = ("typed", "whole", "fraction", "grouped")
# Beside these units, a plain 12 could be on either scale.
SCALES = {"unit %", "unit k"}


class FirstCell(NamedTuple):
    """A column's first cell of some form, and the `number` that the column gives that form."""

    number: int
    where: str
    cell: Any


def _read_text(text: str) -> tuple[float, Form]:
    """Parse a cell that is no plain number, ISO date or gap."""
    if text.casefold() in FLAGS:
        return float(FLAGS[text.casefold()]), FLAG
    if len(text) > LONGEST_VALUE or not any(map(str.isdigit, text)):
        return math.nan, WORD
    unread = UNREAD if len(text) <= 40 and FORMATTED_NUMBER.fullmatch(text) else WORD
    return read_date(text) or read_amount(text) or (math.nan, unread)


def _style(form: Form, settled: str | None, is_whole: bool) -> str:
    """Name what a later file needs to know of a cell. A plain 1.25 needs nothing."""
    convention = settled if form.is_ambiguous else form.convention
    is_plain = form.kind == "fraction" and form.convention == convention == POINT
    if is_plain and not (form.is_ambiguous and is_whole):
        convention = ""
    parts = "date" * (form.kind == "date"), convention, form.unit and f"unit {form.unit}"
    return STYLE_SEPARATOR.join(filter(None, parts))


def _written(number: float, form: Form) -> str:
    """Return a text that parses as a plain cell did, or "" if its category does so too."""
    text = fold(number)
    if form == ISO:
        return iso_text(number)
    if form.kind == "fraction" or THOUSANDS.fullmatch(text):
        # Only three decimals leave a mark in doubt.
        text = np.format_float_positional(number, min_digits=3 if form.is_ambiguous else 4)
        return text.replace(".", ",") if form.convention == COMMA else text
    return ""


class Cells:
    """One column's cells as they are read. With `literal`, even 007 and NA stay as text.

    `forms` has the first cell of each form. A cell such as 12 kg is kept both as a number and as
    text, until the column's kind is known.
    """

    def __init__(self, name: str, literal: bool = False) -> None:
        self.forms: dict[Form, FirstCell] = {}
        self._settled: str | None = None
        self._name, self._literal = name, literal
        self._known_forms: dict[Form, Form] = {}
        self._usual: dict[str | None, int] = {}
        self._too_large: FirstCell | None = None
        self.clear()

    def clear(self) -> None:
        """Drop the cells, but keep what they have shown for the file's next chunk."""
        self._numbers, self._form_numbers = array("d"), bytearray()
        self._text_rows, self._text_codes = array("q"), array("q")
        self._texts: dict[str, int] = {}
        self._text_values = array("d")
        self._text_forms: list[Form] = []
        # Rows that lack this column are stored as gaps, a position and a size, until the end.
        self._gap_places, self._gap_sizes, self._left_out = array("q"), array("q"), 0

    def pad(self, rows: int) -> None:
        """Extend the column to `rows` with missing cells, since a JSON row may omit a key."""
        if size := rows - len(self._numbers) - self._left_out:
            self._gap_places.append(len(self._numbers))
            self._gap_sizes.append(size)
            self._left_out += size

    def _padded(self, column: Array, gap: float | str) -> Array:
        if not self._left_out:
            return column
        return np.insert(column, np.repeat(self._gap_places, self._gap_sizes), gap)

    def add(self, cell: Any, where: str) -> None:
        # Most cells are of a usual form that came before, and take this shorter way.
        number, shape, usual = math.nan, None, self._usual
        if type(cell) is float or type(cell) is int:
            number, shape = cell, "typed" if cell else "0"
        elif type(cell) is not str or not usual:
            pass
        elif "iso" in usual:
            number, shape = iso_days(cell) or math.nan, "iso"
        elif cell[-1:] > " " and "_" not in cell:
            mark = "," if "," in cell else "."
            try:
                number = float(cell if mark == "." else cell.replace(",", "."))
            except ValueError:
                return self._add_any(cell, where)
            if mark not in cell:
                shape = "1" if number else "0"
            else:
                shape = mark + "000" if cell[-4:-3] == mark and THOUSANDS.fullmatch(cell) else mark
        if shape not in usual or not -LARGEST_FEATURE <= number <= LARGEST_FEATURE:
            return self._add_any(cell, where)
        self._numbers.append(number)
        return self._form_numbers.append(usual[shape])

    def _add_any(self, cell: Any, where: str) -> None:
        if type(cell) is str and cell in self._texts:
            number, form = self._text(cell)
        elif self._literal and isinstance(cell, str | int):
            number, form = self._text(str(cell).strip())
        elif cell is True or cell is False:
            number, form = self._text(str(cell).lower())
        elif type(cell) is np.datetime64 or (plain := as_number(cell)) is None:
            number, form = self._other(cell, where)
        else:
            number, form = plain, form_of(cell, plain)
        if (first := self.forms.get(form)) is None:
            form = UNREAD if form.unit and len(self.forms) >= MOST_FORMS else form
            first = self.forms.setdefault(form, FirstCell(len(self.forms), where, cell))
            if form in SHAPES and not self._literal:
                self._usual[SHAPES[form]] = first.number
        if abs(number) > LARGEST_FEATURE and self._too_large is None:
            self._too_large = FirstCell(first.number, where, cell)
        self._numbers.append(number)
        self._form_numbers.append(first.number)

    def _other(self, cell: Any, where: str) -> tuple[float, Form]:
        if isinstance(cell, int):  # Too large for a float.
            return math.inf, form_of(cell, math.inf)
        if isinstance(cell, list | dict | tuple):
            raise UserError(
                f"{where}, column {self._name!r}: a cell should be one number or text, not a "
                f"{type(cell).__name__}; give each part a column, or list it in data.ignore"
            )
        text = "" if cell is None else str(cell).strip()
        if text not in self._texts:
            if text.casefold() in MISSING:
                return math.nan, GAP
            if (days := iso_days(text)) is not None:
                return days, ISO
        return self._text(text)

    def _text(self, text: str) -> tuple[float, Form]:
        code = self._texts.setdefault(text, len(self._texts))
        if code == len(self._text_forms):
            number, form = (math.nan, WORD) if self._literal else _read_text(text)
            self._text_values.append(number)
            # Equal forms share one object.
            self._text_forms.append(self._known_forms.setdefault(form, form))
        self._text_rows.append(len(self._numbers))
        self._text_codes.append(code)
        return self._text_values[code], self._text_forms[code]

    def _having(self, forms: Collection[Form]) -> Array:
        """Return a mask of the cells that have one of these forms."""
        marks: Array = np.array([form in forms for form in self.forms], bool)
        is_so: Array = marks[np.frombuffer(self._form_numbers, np.uint8)]
        return is_so

    def looks_like_text(self) -> bool:
        """Guess whether this is text. A typo, a unit or a few words are not enough."""
        if {"a", "b"} <= {form.unit for form in self.forms}:
            return True  # Codes, such as the seats 12A and 12B.
        if not (words := self._text_forms.count(WORD) + self._text_forms.count(FLAG)):
            return False
        is_word = self._having([WORD, FLAG])
        numbers = np.asarray(self._numbers)[~is_word]
        if words <= FEW_WORDS and len(np.unique(numbers[~np.isnan(numbers)])) > MANY_NUMBERS:
            return False
        return bool(2 * is_word.sum() > (~self._having([GAP])).sum())

    def texts(self) -> Array:
        numbers = np.array(self._numbers)
        numbers[rows := np.asarray(self._text_rows)] = math.nan
        numbers, which = np.unique(numbers, return_inverse=True)
        column = np.array(list(map(fold, numbers)), object)[which]
        column[rows] = np.array(list(self._texts), object)[np.asarray(self._text_codes)]
        return self._padded(column, "")

    def written(self) -> Array | None:
        """Return what `texts` loses of numbers and dates, as of 12.000, or None if nothing."""
        column, numbers = np.full(len(self._numbers), "", object), np.asarray(self._numbers)
        is_plain = np.isfinite(numbers)
        is_plain[np.asarray(self._text_rows)] = False
        for form in self.forms:
            rows = is_plain & self._having([form])
            values, which = np.unique(numbers[rows], return_inverse=True)
            column[rows] = np.array([_written(each, form) for each in values], object)[which]
        return self._padded(column, "") if any(column) else None

    def numbers(
        self, file: FileEvidence, trained: Collection[str] | None, is_checked: bool = False
    ) -> tuple[Array, Array | None]:
        """Return the cells as numbers, and each one's style unless all are plain.

        `trained` has the column's styles in training, if this is a later file. If the caller would
        notice a misread number (`is_checked`), a cell that nothing settles gets its first reading.
        """
        self._require_one_kind(trained, is_checked, file.section)
        column, settled = np.array(self._numbers), None
        if ambiguous := [form for form in self.forms if form.is_ambiguous]:
            # A number's digits without its mark, which is its value if that separates thousands.
            scale = 100 if ambiguous[0].unit == "%" else 1
            digits = np.round(column * 1000 * scale)
            is_padded = not (digits[self._having(ambiguous)] % 10).all()
            settled = settle(self.forms, trained, file, is_padded)
            if (settled is None and not is_checked) or self._settled not in (None, settled):
                raise self._unsettled(ambiguous[0], file, trained)
            self._settled = settled
            if settled == POINT and trained is None and POINT not in file.shown | file.stated:
                logger.warning(
                    "%s is read as a fraction; if the point marks thousands, set %s",
                    self._cite(ambiguous[0]),
                    file.setting(COMMA, self._name),
                )
            if settled == MONTH_FIRST:
                self._read_month_first(column)
            elif settled is not None:
                others = self._having([form for form in ambiguous if form.convention != settled])
                column[others] = digits[others] / scale
        return self._padded(column, math.nan), self._styles(column, settled)

    def _read_month_first(self, column: Array) -> None:
        values = np.array(self._text_values)
        for text, code in self._texts.items():
            if self._text_forms[code].is_ambiguous and (found := read_date(text, MONTH_FIRST)):
                values[code] = found[0]
        column[np.asarray(self._text_rows)] = values[np.asarray(self._text_codes)]

    def _styles(self, column: Array, settled: str | None) -> Array | None:
        styles = [[_style(form, settled, each) for each in (False, True)] for form in self.forms]
        if not any(map(any, styles)):
            return None
        is_whole = (np.floor(column) == column).view(np.uint8)
        found = np.array(styles, object)[np.frombuffer(self._form_numbers, np.uint8), is_whole]
        return self._padded(found, "") if any(found) else None

    def _cite(self, form: Form | FirstCell) -> str:
        _, where, cell = self.forms[form] if isinstance(form, Form) else form
        return f"{where}, column {self._name!r}: {_quoted(cell)}"

    def _beside(self, form: Form) -> str:
        _, where, cell = self.forms[form]
        return f"{_quoted(cell)} ({where.rpartition(', ')[2]})"

    def _unsettled(
        self, form: Form, file: FileEvidence, trained: Collection[str] | None
    ) -> UserError:
        one, other = form.convention, OPPOSITE[form.convention]
        as_read, opposite = (file.setting(each, self._name) for each in (one, other))
        if form.kind == "date":
            doubt, plain = "may have the day or the month first", "write dates as YYYY-MM-DD"
            remedy = f"{as_read} or {opposite}"
        else:
            doubt = "has a mark that may be for thousands or a fraction"
            plain = "write it without grouping, or with another number of decimals"
            remedy = f"{opposite} for thousands, or {as_read}"
        against = [each for each in self.forms if shown_by([each]) & {one, other} - file.stated]
        if trained is not None:
            remedy = (
                f"training does not settle it for this file, so {plain}, or train with {remedy}"
            )
        elif against and (stated := file.stated & {one, other}):
            key = SETTINGS[stated.pop()]
            remedy = (
                f"{self._beside(against[0])} contradicts {file.section}.{key}; if that is for "
                f"another column, set '{file.section}.{key.replace('=', '={COLUMN: ')}}}'"
            )
        else:
            remedy = f"set {remedy}"
        return UserError(f"{self._cite(form)} {doubt}: {remedy}")

    def _require_one_kind(
        self, trained: Collection[str] | None, is_checked: bool, section: str
    ) -> None:
        """Refuse cells that are not all numbers in one unit, or all dates in one order."""
        remedy = ", as the model's column is"
        if trained is None and section == "data":
            remedy = ": mend it, or list the column in data.categories or data.ignore"
        elif trained is None:
            remedy = f": mend it, or list the features in {section}.columns.observation"
        if self._too_large:
            raise UserError(
                f"{self._cite(self._too_large)} is not within ±{LARGEST_FEATURE:g}{remedy}"
            )
        if unread := [form for form in self.forms if form in (WORD, UNREAD)]:
            raise UserError(
                f"{self._cite(unread[0])} is not a plain number, a number with a unit, a date such "
                f"as YYYY-MM-DD or an empty cell{remedy}"
            )
        dates = [form for form in self.forms if form.kind == "date"]
        numbers = [form for form in self.forms if form.kind in NUMBERS]
        orders = [Form("date", each) for each in (DAY_FIRST, MONTH_FIRST)]
        if others := dates and [form for form in self.forms if form not in (*dates, GAP)]:
            raise UserError(f"{self._cite(others[0])} is no date, unlike {self._beside(dates[0])}")
        if all(form in dates for form in orders):
            raise UserError(
                f"{self._cite(orders[1])} has the month first, and {self._beside(orders[0])} the "
                "day: write dates as YYYY-MM-DD"
            )
        if trained is None:
            units = {form.unit: form for form in reversed(numbers)}
            if len(units) > 1:
                named = ", ".join(unit or "none" for unit in sorted(units))
                odd = next(form for form in numbers if form.unit != numbers[0].unit)
                raise UserError(
                    f"{self._cite(odd)} is not in the unit of {self._beside(numbers[0])}; the "
                    f"column's units are {named:.100}{remedy}"
                )
        elif not is_checked:
            self._require_as_trained(numbers, trained)

    def _require_as_trained(self, numbers: list[Form], trained: Collection[str]) -> None:
        """Refuse another unit than the model's. A typed number is taken to be in the model's."""
        unit = next((each for each in trained if each.startswith("unit ")), "no unit")
        for form in numbers:
            if form.kind != "typed" and "date" in trained:
                raise UserError(f"{self._cite(form)} is no date, as the model's column is")
            is_unclear = not form.unit and form.kind != "typed" and unit in SCALES
            if is_unclear or (form.unit and f"unit {form.unit}" != unit):
                own = f"unit {form.unit}" if form.unit else "no unit"
                raise UserError(f"{self._cite(form)} has {own}, and the model's column {unit}")


def _quoted(cell: object) -> str:
    return f"{cell.strip() if isinstance(cell, str) else cell!r:.40}"
