"""The design matrix: encoded rows as features and targets, a bounded number at a time."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.bayes.bases import Basis
from trl_unlearn.bayes.likelihoods import Likelihood

FLOATS_PER_PASS = 2**20
CACHED_FLOATS = 2**26


class DesignRows(NamedTuple):
    """A batch of rows. `residual` is the prior variance of each that no weight explains."""

    features: Tensor
    residual: Tensor | None
    targets: Tensor

    def split(self, size: int) -> Iterator["DesignRows"]:
        for start in range(0, len(self.targets), max(1, size)):
            part = slice(start, start + max(1, size))
            residual = None if self.residual is None else self.residual[part]
            yield DesignRows(self.features[part], residual, self.targets[part])


@dataclass(frozen=True)
class Design:
    """Rows with their model. `index` picks from `inputs`: `[n, 1]`, or `[n, 2]` for a vote."""

    basis: Basis
    likelihood: Likelihood
    inputs: Tensor
    index: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.index)

    @property
    def size(self) -> int:
        """How many weights there are."""
        return self.likelihood.outputs * self.basis.width

    @property
    def device(self) -> torch.device:
        return self.inputs.device

    def take(self, rows: Tensor | slice) -> "Design":
        return replace(self, index=self.index[rows], targets=self.targets[rows])

    def batch(self, size: int | None, rng: np.random.Generator) -> "Design":
        if size is None or size >= len(self):
            return self
        return self.take(torch.from_numpy(rng.choice(len(self), size, False)).to(self.device))

    def _computed(self) -> Iterator[DesignRows]:
        outputs = self.likelihood.outputs
        floats = max(self.inputs.shape[1], outputs * self.size, 128 * outputs)
        step = max(16, FLOATS_PER_PASS // floats)
        for start in range(0, len(self), step):
            index = self.index[start : start + step]
            features, residual = self.basis(self.inputs[index[:, 0]])
            if index.shape[1] == 2:
                features = features - self.basis(self.inputs[index[:, 1]])[0]
            yield DesignRows(features, residual, self.targets[start : start + step])

    @functools.cached_property
    def _cached(self) -> list[DesignRows]:
        return list(self._computed())

    def passes(self, once: bool = False) -> Iterator[DesignRows]:
        """Yield the rows in batches, cached if they fit and are not needed just `once`."""
        fits = len(self) * self.basis.width <= CACHED_FLOATS
        return iter(self._cached) if fits and not once else self._computed()
