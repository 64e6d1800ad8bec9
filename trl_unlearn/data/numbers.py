"""Whether a file's commas and points mark fractions or thousands."""

import re
from collections.abc import Iterable

from trl_unlearn.core.errors import UserError

THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[,.]\d{3}\s*")


class DecimalMarks:
    """1,234 is a fraction only if another cell shows that commas are decimal marks.

    Beside decimal commas, the same goes for 1.234 and points.
    """

    def __init__(self) -> None:
        self.shown: set[str] = set()
        self._doubts: dict[str, str] = {}

    def note(self, mark: str, cell: object, where: str, column: str) -> None:
        if isinstance(cell, str) and mark in cell:
            if not THOUSANDS.fullmatch(cell):
                self.shown.add(mark)
            elif mark not in self._doubts:
                self._doubts[mark] = f"{where}, column {column!r}: {cell.strip()}"

    def require_no_doubt(self, others: Iterable["DecimalMarks"] = ()) -> None:
        """`others` are those of more columns in the same file."""
        shown, doubts = set(self.shown), self._doubts
        for other in others:
            shown, doubts = shown | other.shown, other._doubts | doubts
        mark = "." if "," in shown else ","
        if mark in doubts and mark not in shown:
            raise UserError(
                f"{doubts[mark]} has a {mark!r} that may mark thousands or a fraction: "
                "save it without"
            )
