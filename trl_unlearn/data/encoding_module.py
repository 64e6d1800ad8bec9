"""The column encoder as a module that torch.export can trace."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trl_unlearn.data.encoding import Code, Encoder, shift_of


class InputCode(NamedTuple):
    """How one input follows from the cell in its `column`.

    It is `if_missing` for a gap, and `if_above` or its negative for an outlier. Otherwise it is the
    scaled number, or 1 if the cell is the category at `place`. `shift` is added in each case.
    """

    column: int
    centre: float = 0.0
    factor: float = 0.0
    shift: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    if_missing: float = 0.0
    if_above: float = 0.0
    place: float = math.nan


def _input_codes(at: int, code: Code) -> list[InputCode]:
    if code["kind"] == "category":
        names = enumerate(code["values"])
        return [InputCode(at, if_missing=name == "", place=place) for place, name in names]
    centre, factor, bounded = code["centre"], code["factor"], InputCode(at)
    if "reach" in code:
        below, above = code["reach"]
        bounded = InputCode(at, low=centre - below / factor, high=centre + above / factor)
    return [
        bounded._replace(centre=centre, factor=factor, shift=shift_of(code)),
        *[InputCode(at, if_missing=1)] * code["marks_missing"],
        *[bounded._replace(if_above=1)] * code.get("marks_outliers", False),
    ]


class EncoderModule(nn.Module):
    """A traceable `Encoder.inputs`. A category comes as its place in the list, a gap as NaN."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        codes = enumerate(encoder.columns.values())
        inputs = [each for at, code in codes for each in _input_codes(at, code)]
        column, *rows = (row.clone() for row in torch.tensor(inputs, dtype=torch.float64).T)
        self.centre, self.factor, self.shift, self.low, self.high = rows[:5]
        self.if_missing, self.if_above, self.place = rows[5:]
        self.column = column.long()

    def forward(self, features: Tensor) -> Tensor:
        cells = features.index_select(1, self.column)
        sides = (cells > self.high).double() - (cells < self.low).double()
        usual = (cells - self.centre) * self.factor + (cells == self.place).double()
        present = torch.where(sides == 0, usual, sides * self.if_above)
        inputs: Tensor = torch.where(cells.isnan(), self.if_missing, present) + self.shift
        return inputs
