"""Streams the cells of an Excel workbook's sheets."""

import datetime
import functools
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


class Workbook:
    """An open .xlsx file. A formula gives the value that was saved with it."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        if not zipfile.is_zipfile(file):
            raise UserError(f"{path} is not an .xlsx workbook, or it has a password")
        if sum(each.file_size for each in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED:
            raise UserError(f"{path} holds more than {MAX_UNPACKED / 1e9:g} GB unpacked: use CSV")
        self._path, self._file = path, file
        self._formulas = _load(file, values=False)
        sheets = self._formulas.worksheets
        self.sheet_names = [each.title for each in sheets]
        self.visible_names = [each.title for each in sheets if each.sheet_state == "visible"]

    @functools.cached_property
    def _values(self) -> Any:
        return _load(self._file, values=True)

    def rows(self, name: str) -> Iterator[list[Any]]:
        """Yield a sheet's rows from the first, each up to its last cell that holds something."""
        computed = None  # openpyxl gives formulas or their values, so they take a second pass.
        for number, row in enumerate(self._formulas[name].iter_rows(), 1):
            if number > MAX_ROWS:
                raise UserError(f"{self._path} has more rows than a sheet can hold")
            if computed is None and any(cell.data_type == "f" for cell in row):
                computed = self._values[name].iter_rows(number)
            saved = row if computed is None else next(computed)
            for cell, result in zip(row, saved, strict=True) if computed else ():
                if cell.data_type == "f" and result.data_type == "n" and result.value is None:
                    raise UserError(
                        f"{self._path}, cell {cell.coordinate}: its formula has no saved value; "
                        "open the workbook in a spreadsheet, and save it"
                    )
            cells = ["" if cell.value is None else _value(cell) for cell in saved]
            while cells and cells[-1] == "":
                cells.pop()
            yield cells


def _load(file: IO[bytes], values: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # They are about styles.
        book = openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Programs state wrong ones, which would cut rows off.
    return book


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
