"""Checks the decimal marks of columns that are parsed a row at a time, as `obs_0`... are."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.table_source import TableFormat
from trl_unlearn.data.cells import Cells
from trl_unlearn.data.conventions import OPPOSITE, POINT, Form, file_evidence, stated_for
from trl_unlearn.data.numbers import as_number, form_of
from trl_unlearn.data.tables import Row


class DecimalMarks:
    """Keeps one cell of each form that has a mark, and judges a column by those as `Cells` does."""

    def __init__(self, columns: Sequence[str], keys: TableFormat) -> None:
        self._columns, self._keys, self._separator = columns, keys, ""
        self._stated = {name: stated_for(keys, name) for name in columns}
        # A column that has shown a decimal point needs no further look until a comma comes.
        self._watched = dict.fromkeys(columns)
        self._samples: dict[str, dict[tuple[Form, bool], tuple[str, str, float | None]]] = {}
        self._marked = Counter[str]()

    def noted(self, row: Row, text: str) -> Row:
        """Note a row, whose cells are joined in `text`. Return it without stated group marks."""
        cells, names = row.cells, self._columns if "," in text else list(self._watched)
        if "," not in text and "." not in "".join([str(cells.get(name)) for name in names]):
            return row
        for name in names:
            cell = cells.get(name)
            if not isinstance(cell, str) or (number := as_number(cell)) is None:
                if isinstance(cell, float) and not cell.is_integer():
                    self._watched.pop(name, None)
                continue
            if not (form := form_of(cell, number)).convention:
                continue
            if form.is_ambiguous and OPPOSITE[form.convention] in self._stated[name]:
                cells = cells | {name: (number := float(round(1000 * number)))}
            self._marked[name] += bool(number)
            own = self._samples.setdefault(name, {})
            own.setdefault((form, cell.rstrip().endswith("0")), (cell, row.where, number))
            if form == Form("fraction", POINT) and self._stated[name].isdisjoint([OPPOSITE[POINT]]):
                self._watched.pop(name, None)
        self._separator = row.separator
        return row if cells is row.cells else replace(row, cells=cells)

    def require_no_doubt(self, nonzero: Mapping[str, int]) -> None:
        """Refuse a number that may have been misread. `nonzero` counts each column's numbers."""
        columns = {name: Cells(name) for name in self._samples}
        for name, column in columns.items():
            for cell, where, _ in self._samples[name].values():
                column.add(cell, where)
            if nonzero[name] > self._marked[name]:
                column.add("1", "")  # Some number had no mark.
        forms = {name: column.forms for name, column in columns.items()}
        for name, file in file_evidence(forms, None, self._keys, self._separator).items():
            values = columns[name].numbers(file, None)[0]
            for ((form, _), (cell, where, read)), value in zip(
                self._samples[name].items(), values, strict=False
            ):
                if value != read:
                    raise UserError(
                        f"{where}, column {name!r}: {cell.strip()!r:.40} seems to have a mark for "
                        f"thousands: set {file.setting(OPPOSITE[form.convention], name)}"
                    )
