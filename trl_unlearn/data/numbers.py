"""Parses numbers as people write them, with a comma or a point for fractions or thousands."""

import logging
import re
from collections.abc import Iterable
from typing import Any

from trl_unlearn.core.errors import UserError

logger = logging.getLogger(__name__)

# Far above any real feature, and low enough that a row's norm fits in float32.
LARGEST_FEATURE = 1e15
THOUSANDS = re.compile(r"\s*[-+\u2212]?[1-9]\d{0,2}[,.]\d{3}\s*")
UNDERSCORED = re.compile(r"\s*[-+]?\d{1,3}(_\d{3})+(\.\d*)?\s*")


def as_number(cell: Any) -> float | None:
    """Parse a number, or return None. A comma is a decimal mark; `DecimalMarks` checks that."""
    if isinstance(cell, str) and "_" in cell and not UNDERSCORED.fullmatch(cell):
        return None  # Python would read the band 18_25 as 1825.
    try:
        return float(cell)
    except (OverflowError, TypeError, ValueError):
        is_respelt = isinstance(cell, str) and ("," in cell or "\u2212" in cell)
    return as_number(cell.replace(",", ".").replace("\u2212", "-")) if is_respelt else None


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
