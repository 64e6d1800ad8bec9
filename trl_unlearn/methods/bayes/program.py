"""A Bayesian model as a module that torch.export can trace."""

import math

import torch
from torch import Tensor, nn

from trl_unlearn.bayes.bases import JITTER, KernelBasis
from trl_unlearn.bayes.design import DesignRows
from trl_unlearn.bayes.guides import Guide
from trl_unlearn.bayes.likelihoods import Classes, Noise
from trl_unlearn.bayes.models import Model
from trl_unlearn.bayes.predictions import FLOW_DRAWS
from trl_unlearn.bayes.program import latent_values
from trl_unlearn.bayes.sites import latent_nodes, marginals
from trl_unlearn.core.state import State
from trl_unlearn.data.encoding import Encoder
from trl_unlearn.data.encoding_module import EncoderModule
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
        self.columns = EncoderModule(frame.encoder)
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


def _unit(styles: list[str]) -> State:
    """Say what a column's numbers count, if its cells were dates or had a unit."""
    known = {"date": "days since 1970", "unit %": "fraction: 12% is 0.12"}
    unit = next((each for each in styles if each == "date" or each.startswith("unit ")), None)
    return {"unit": known.get(unit, unit.removeprefix("unit "))} if unit else {}


def describe_columns(encoder: Encoder) -> State:
    columns = [
        {"name": name}
        | ({"categories": code["values"]} if "values" in code else {})
        | _unit(encoder.styles.get(name, []))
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
