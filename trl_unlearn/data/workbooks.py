"""Streams the cells of an Excel workbook's sheets."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trl_unlearn.core.errors import UserError

MAX_UNPACKED = 2 * 10**9  # Its texts are all held in memory.
MAX_ROWS = 2**20  # Excel's own limit.
# Excel keeps 15 digits of a number.
ROUNDED_FROM = 10**15
ESCAPED = re.compile(r"_x(00[01][0-9A-F])_")


def open_sheets(path: Path, file: IO[bytes]) -> dict[str, Any]:
    """Return a workbook's sheets by name. A formula gives the value that was saved with it."""
    import openpyxl

    if not zipfile.is_zipfile(file):
        raise UserError(f"{path} is not an .xlsx workbook, or it has a password")
    if sum(each.file_size for each in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED:
        raise UserError(
            f"{path} holds more than {MAX_UNPACKED / 1e9:g} GB unpacked: save it as CSV"
        )
    with warnings.catch_warnings(action="ignore"):  # They are about styles.
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    return {sheet.title: sheet for sheet in book.worksheets}


def sheet_rows(path: Path, sheet: Any) -> Iterator[list[Any]]:
    """Yield a sheet's rows from the first, each up to its last cell that holds something."""
    sheet.reset_dimensions()  # Programs state wrong ones, which would cut rows off.
    for number, row in enumerate(sheet.iter_rows()):
        if number == MAX_ROWS:
            raise UserError(f"{path} has more rows than a sheet can hold")
        cells = ["" if cell.value is None else _value(cell) for cell in row]
        while cells and cells[-1] == "":
            cells.pop()
        yield cells


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return ESCAPED.sub(lambda code: chr(int(code[1], 16)), value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    if type(value) not in (int, float) or value % 1:
        return value
    if abs(value) >= ROUNDED_FROM:
        return f"{value:.14E}"  # Which, as an id, is pointed out as rounded.
    if re.fullmatch("00+", cell.number_format):  # Shown as 007.
        return f"{int(value):0{len(cell.number_format)}}"
    return int(value)
