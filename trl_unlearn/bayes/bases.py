"""Maps from inputs to the features that a model is linear in. The weights' prior is N(0, I)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import pyro
import torch
from pyro.contrib.gp import kernels
from torch import Tensor
from torch.nn import functional

from trl_unlearn.ops.gaussians import identity_like

KERNELS = {"rbf": kernels.RBF, "matern32": kernels.Matern32, "matern52": kernels.Matern52}
JITTER = 1e-6


@dataclass(frozen=True)
class LinearBasis:
    """The `outputs` features of a frozen `body`, and a constant for the intercept."""

    outputs: int
    prior_scale: Tensor
    has_intercept: bool = True
    body: Callable[[Tensor], Tensor] = lambda inputs: inputs

    @property
    def width(self) -> int:
        return self.outputs + self.has_intercept

    def __call__(self, inputs: Tensor) -> tuple[Tensor, None]:
        features = self.body(inputs).double()
        return self.prior_scale * functional.pad(features, (0, self.has_intercept), value=1), None


@dataclass(frozen=True)
class KernelBasis:
    """A sparse Gaussian process. The weights are its whitened values at the inducing `points`."""

    kernel: str
    variance: Tensor
    lengthscale: Tensor
    points: Tensor

    @property
    def width(self) -> int:
        return len(self.points)

    def _correlation(self, inputs: Tensor) -> Tensor:
        # Pyro expands the squared distance, which would cancel far from the origin.
        centre, one = self.points.detach().mean(0), self.points.new_ones(())
        first, second = ((each - centre) / self.lengthscale for each in (inputs, self.points))
        with pyro.settings.context(module_local_params=True):  # Or all models would share them.
            kernel = KERNELS[self.kernel](len(centre), one, one).requires_grad_(False)
            correlation: Tensor = kernel(first, second)
        return correlation

    @functools.cached_property
    def _factor(self) -> Tensor:
        among = self._correlation(self.points)
        factor: Tensor = torch.linalg.cholesky(among + JITTER * identity_like(among))
        return factor

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        whitened = torch.linalg.solve_triangular(
            self._factor.T, self._correlation(inputs.double()), upper=True, left=False
        )
        unexplained = (1 - whitened.square().sum(1)).clamp(min=0)
        return self.variance.sqrt() * whitened, self.variance * unexplained


# Each returns features `[n, width]`, and any prior variance `[n]` that they do not explain.
Basis = LinearBasis | KernelBasis
