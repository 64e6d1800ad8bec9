"""Parses numbers as people write them: with decimal commas, grouped digits and units."""

import re
from typing import Any

from trl_unlearn.data.conventions import COMMA, OPPOSITE, POINT, Form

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
    """Parse a number, or return None. A comma is a decimal mark; `form_of` says if that is sure."""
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
