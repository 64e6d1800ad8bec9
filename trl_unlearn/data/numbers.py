"""Parses numbers as people write them: with decimal commas, grouped digits and units."""

import logging
import re
from collections.abc import Iterable
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.data.conventions import COMMA, OPPOSITE, POINT, Form

logger = logging.getLogger(__name__)

# Far above any real feature, and low enough that a row's norm fits in float32.
LARGEST_FEATURE = 1e15
THOUSANDS = re.compile(r"\s*[-+\u2212]?[1-9]\d{0,2}[,.]\d{3}\s*")
UNDERSCORED = re.compile(r"\s*[-+]?\d{1,3}(_\d{3})+(\.\d*)?\s*")
CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽₺₪]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|Rs\.?"
AMOUNT = re.compile(
    rf"""
    (?P<sign>[-+]?) (?:(?P<before>{CURRENCY})\s?)? (?P<late_sign>-?)
    (?P<digits>[.,]?\d(?:[\d.,'\u2019\s]*\d)?) (?!(?:st|nd|rd|th)$) \s?
    (?P<after> {CURRENCY} | (?:(?:sq|cu|fl|mm|deg)\.?\s)?(?:[^\W\d_]|[%‰°])
        (?:[^\W\d_]|[/·%]){{0,15}}[23.]? )?
    """,
    re.VERBOSE,
)
# Groups of three digits, or of two before the last, as in India. Then any other mark and decimals.
GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>[,.'\u2019\s])(?:(?:\d{3}(?P=mark))*|(?:\d\d,)+)\d{3})"
    r"(?:(?!(?P=mark))(?P<point>[.,])(?P<decimals>\d+))?"
)
MARKS = {".": POINT, ",": COMMA}
GAP, ZERO, TYPED, INTEGER = Form("gap"), Form("zero"), Form("typed"), Form("whole")
# By a number's mark, and by whether that could also separate thousands.
FRACTIONS = {
    mark: [Form("fraction", convention, is_ambiguous) for is_ambiguous in (False, True)]
    for mark, convention in MARKS.items()
}


def as_number(cell: Any) -> float | None:
    """Parse a number, or return None. A comma is a decimal mark; `DecimalMarks` checks that."""
    if isinstance(cell, str) and "_" in cell and not UNDERSCORED.fullmatch(cell):
        return None  # Python would read the band 18_25 as 1825.
    try:
        return float(cell)
    except (OverflowError, TypeError, ValueError):
        is_respelt = isinstance(cell, str) and ("," in cell or "\u2212" in cell)
    return as_number(cell.replace(",", ".").replace("\u2212", "-")) if is_respelt else None


def form_of(cell: object, number: float) -> Form:
    """Return the form of a cell that `as_number` has read."""
    if not isinstance(cell, str):
        return GAP if number != number else TYPED if number else ZERO
    if (mark := "." if "." in cell else ",") in cell:
        return FRACTIONS[mark][THOUSANDS.fullmatch(cell) is not None]
    return GAP if number != number else INTEGER if number else ZERO


def read_amount(text: str) -> tuple[float, Form] | None:
    """Parse a number with grouped digits or a unit, or return None. 12% is 0.12, and (12) is -12.

    An ambiguous mark is read as a decimal one.
    """
    is_loss = text.startswith("(") and text.endswith(")")
    found = AMOUNT.fullmatch((text[1:-1] if is_loss else text).replace("\u2212", "-"))
    if not found or len(signs := "-" * is_loss + found["sign"] + found["late_sign"]) > 1:
        return None
    digits, unit = found["digits"], (found["before"] or "") + _unit(found["after"] or "")
    number = as_number(digits)
    if number is not None and not (found["before"] in ("$", "£") and _is_grouped_price(digits)):
        digits, form = digits.replace(",", "."), form_of(digits, number or 1)
    elif grouped := GROUPED.fullmatch(digits):
        digits = re.sub(r"\D", "", grouped["whole"]) + "." + (grouped["decimals"] or "")
        by_group = OPPOSITE.get(MARKS.get(grouped["mark"], ""), "")
        form = Form("grouped", MARKS.get(grouped["point"], by_group))
    else:
        return None
    return float(signs + digits + "e-2" * (unit == "%")), form._replace(unit=unit)


def _is_grouped_price(digits: str) -> bool:
    return "," in digits and THOUSANDS.fullmatch(digits) is not None


def _unit(text: str) -> str:
    """Normalise a unit, so that Kg is kg and years is year. Mg is not mg, nor ms m."""
    if re.fullmatch(CURRENCY, text):
        return text
    plain = text.lower().removesuffix(".")
    if len(plain) > 2 and "/" not in plain:
        plain = plain.removesuffix("s")
    return "M" + plain[1:] if text.startswith("M") and len(plain) < 3 else plain


class DecimalMarks:
    """Collects evidence of a file's decimal mark, in order to refuse ambiguous numbers.

    1,234 is a fraction only if another cell has a decimal comma. If one has, 1.234 is ambiguous.
    """

    def __init__(self, separator: str = "") -> None:
        self.separator = separator
        self._shown: set[str] = set()
        self._doubts: dict[str, str] = {}

    def unsettled(self, text: str) -> bool:
        """Return whether `text` has a mark that is not yet known to be a decimal mark."""
        return ("." in text and "." not in self._shown) or ("," in text and "," not in self._shown)

    def note(self, cell: object, where: str, column: str) -> None:
        """Record the evidence in a cell that was read as a number."""
        if not isinstance(cell, str):
            return
        if (mark := "," if "," in cell else ".") not in self._shown and mark in cell:
            if not THOUSANDS.fullmatch(cell):
                self._shown.add(mark)
            elif mark not in self._doubts:
                self._doubts[mark] = f"{where}, column {column!r}: {cell.strip()}"

    def require_no_doubt(self, others: Iterable["DecimalMarks"] = ()) -> None:
        """Refuse an ambiguous number. `others` hold the evidence of the file's other columns."""
        shown, doubts = set(self._shown), self._doubts
        for other in others:
            shown, doubts = shown | other._shown, other._doubts | doubts
        mark = "." if "," in shown else ","
        if mark in doubts and mark not in shown:
            raise UserError(
                f"{doubts[mark]} has a {mark!r} that may mark thousands or a fraction: "
                "save it without"
            )
        # Spreadsheets write semicolons where the decimal mark is a comma.
        if self.separator == ";" and "." in doubts and not shown:
            logger.warning(
                "%s is read as a fraction; if the point marks thousands, save it without",
                doubts["."],
            )
