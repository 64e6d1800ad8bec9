"""The likelihoods: how a target follows from a row's latent values."""

from dataclasses import dataclass
from typing import Any

import torch
from pyro import distributions
from scipy.linalg import helmert
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Classes:
    """The likelihood of a class: logistic for two, and softmax for more.

    Adding to every logit changes nothing, so the latent values are their orthonormal contrasts.
    """

    count: int

    @property
    def outputs(self) -> int:
        return self.count - 1

    def _logits(self, latent: Tensor) -> Tensor:
        if self.count == 2:
            return functional.pad(latent, (1, 0))
        return latent @ latent.new_tensor(helmert(self.count))

    def distribution(self, latent: Tensor) -> Any:
        if self.count == 2:
            return distributions.Bernoulli(logits=latent[..., 0], validate_args=False)
        return distributions.Categorical(logits=self._logits(latent), validate_args=False)

    def probabilities(self, latent: Tensor) -> Tensor:
        if self.count == 2:
            return torch.cat([-latent, latent], -1).sigmoid()
        return self._logits(latent).softmax(-1)


@dataclass(frozen=True)
class Noise:
    """The likelihood of a number: Gaussian, with the standard deviation `scale`."""

    scale: Tensor
    outputs: int = 1

    def distribution(self, latent: Tensor) -> Any:
        return distributions.Normal(latent[..., 0], self.scale, validate_args=False)


# Each gives the Pyro distribution of a target, from the latent values `[..., outputs]`.
Likelihood = Classes | Noise
