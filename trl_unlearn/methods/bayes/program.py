"""A Bayesian model as a module that torch.export can trace."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trl_unlearn.bayes.bases import JITTER, KernelBasis
from trl_unlearn.bayes.design import DesignRows
from trl_unlearn.bayes.encoding import Code, Encoder, shift_of
from trl_unlearn.bayes.guides import Guide
from trl_unlearn.bayes.likelihoods import Classes, Noise
from trl_unlearn.bayes.models import Model
from trl_unlearn.bayes.predictions import FLOW_DRAWS
from trl_unlearn.bayes.program import latent_values
from trl_unlearn.bayes.sites import latent_nodes, marginals
from trl_unlearn.core.state import State
from trl_unlearn.exporting.programs import EXAMPLE_ROWS, Port, Program
from trl_unlearn.exporting.usage import ONLY_DIFFERENCES
from trl_unlearn.ops.kernels import squared_distances
from trl_unlearn.ops.quadrature import even_draws


class KernelFeatures(nn.Module):
    """A traceable `KernelBasis`, without Pyro's kernels."""

    def __init__(self, basis: KernelBasis) -> None:
        super().__init__()
        self._kernel, self.variance, self.unit = basis.kernel, basis.variance, basis.lengthscale
        self.centre = basis.points.mean(0)
        self.points = (basis.points - self.centre) / self.unit
        identity = torch.eye(basis.width, dtype=torch.float64)
        factor = torch.linalg.cholesky(self._correlation(basis.points) + JITTER * identity)
        self.whitening = torch.linalg.solve_triangular(factor.T, identity, upper=True)

    def _correlation(self, inputs: Tensor) -> Tensor:
        squared = squared_distances((inputs - self.centre) / self.unit, self.points).clamp(min=0)
        if self._kernel == "rbf":
            return (-squared / 2).exp()
        order = {"matern32": 3, "matern52": 5}[self._kernel]
        far = math.sqrt(order) * (squared + 1e-12).sqrt()
        return (1 + far + (order == 5) * far.square() / 3) * (-far).exp()

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        whitened = self._correlation(inputs) @ self.whitening
        unexplained = (1 - whitened.square().sum(1)).clamp(min=0)
        return self.variance.sqrt() * whitened, self.variance * unexplained


class Predicting(nn.Module):
    """A traceable `Model.predict`, for one batch of rows whose categories are numbered."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._frame, self._gaussian = frame, gaussian = model.frame, model.posterior.gaussian
        self.network, self._likelihood = frame.network, frame.likelihood
        basis = frame.basis
        self.basis = KernelFeatures(basis) if isinstance(basis, KernelBasis) else basis
        self._is_number = frame.has_votes or frame.is_conjugate
        self.scale = gaussian.scale  # It is cached, which must not happen while tracing.
        self.columns = Columns(frame.encoder)
        self.noise = self.draws = None
        if model.posterior.flow:
            outputs = self._likelihood.outputs
            noise = torch.from_numpy(even_draws(outputs + len(gaussian.mean), FLOW_DRAWS))
            self.noise = noise[:, :outputs].clone()
            self.draws = Guide(model.posterior).draw(noise[:, outputs:])[0].detach()

    def _latents(self, rows: DesignRows) -> tuple[Tensor, Tensor]:
        if self.noise is None or self.draws is None:
            moments = marginals(self._gaussian, rows)
            return latent_nodes(*moments, "coarse" if self._is_number else "fine")
        values = latent_values(rows, self.draws)
        if rows.residual is not None:
            values = values + self.noise[:, None] * rows.residual.sqrt()[:, None]
        return values, torch.full_like(self.noise[:, 0], 1 / len(self.noise))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        inputs, likelihood = self.columns.forward(features.double()), self._likelihood
        design, residual = self.basis(inputs)
        values, weights = self._latents(DesignRows(design, residual, targets=inputs[:, 0]))
        if isinstance(likelihood, Classes) and not self._is_number:
            values = likelihood.probabilities(values)
        mean = (weights[:, None, None] * values).sum(0)
        variance = (weights[:, None, None] * (values - mean).square()).sum(0)
        if isinstance(likelihood, Noise):
            code, std = self._frame.encoder.target, (variance + likelihood.scale.square()).sqrt()
            return mean[:, 0] / code["factor"] + code["centre"], std[:, 0] / code["factor"]
        if self._is_number:
            return mean[:, 0], variance[:, 0].sqrt()
        mean, std = mean.clamp(0, 1), variance.sqrt()
        return (mean[:, 1], std[:, 1]) if likelihood.outputs == 1 else (mean, std)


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


class Columns(nn.Module):
    """A traceable `Encoder.inputs`."""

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


def describe_columns(encoder: Encoder) -> State:
    columns = [
        {"name": name} | ({"categories": code["values"]} if "values" in code else {})
        for name, code in encoder.columns.items()
    ]
    return {"columns": columns, "classes": encoder.classes}


def bayes_program(model: Model) -> Program:
    frame, width = model.frame, len(model.frame.encoder.columns)
    classes, shape, rows = len(frame.encoder.classes), tuple[int, ...](), "A row for each response"
    if frame.has_votes:
        mean, std = f"The mean reward. {ONLY_DIFFERENCES}", "Its spread over the posterior"
    else:
        rows = "Raw values, with the columns in the order of `columns.json`. NaN is a missing cell"
        if any(frame.encoder.kinds.values()):
            rows += (
                ". A category is its place in the column's list there, from 0, or -1 if it is not "
                "listed. The lists are folded (Unicode NFC, Python's `casefold`, single spaces), "
                "with yes and true as 1, and no and false as 0"
            )
        mean, std = "The probability of class 1", "Its spread over the posterior"
        if frame.is_conjugate:
            mean, std = "The predictive mean", "The standard deviation of a new target"
        elif classes > 2:
            mean, shape = "Each class's probability", (classes,)
    return Program(
        "model",
        Predicting(model),
        (torch.zeros(EXAMPLE_ROWS, width, dtype=torch.float64),),
        [Port("features", torch.float64, (width,), rows)],
        [Port("mean", torch.float64, shape, mean), Port("std", torch.float64, shape, std)],
        "mean, std = model(features)",
    )
