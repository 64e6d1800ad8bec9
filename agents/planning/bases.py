"""The features that a planner fits in: linear ones, a table's cells, or a kernel's."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.agents.nn.features import Features
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.kernels import gaussian_kernel, pick_landmarks, squared_distances
from trl_unlearn.ops.ridge import CellDesign, DenseDesign, RidgeDesign
from trl_unlearn.ops.rows import deviations, find, thinned

CANDIDATES_PER_LANDMARK = 16


class RidgeBasis(Protocol):
    """Turns states into the design matrix of a ridge regression."""

    def fit(self, states: Array) -> dict[str, Array]:
        """Return the basis's own parameters, given all the distinct states seen so far."""

    def design(self, fitted: dict[str, Array], states: Array) -> RidgeDesign: ...

    def torch_predict(self, fitted: dict[str, Tensor], states: Tensor) -> Tensor:
        """Return the design times `fitted["coefficients"]`, in a way that can be exported."""


def is_one_category(codec: ObservationCodec) -> bool:
    """Return whether a state is a single category, of which a linear function is a table."""
    return codec.size == 1 and bool(codec.is_category[0])


class Linear(nn.Module):
    """A constant, one-hot categories and standardised numbers."""

    def __init__(self, codec: ObservationCodec) -> None:
        super().__init__()
        self._is_category = codec.is_category
        self.expand = None if is_one_category(codec) else Features(codec)

    def fit(self, states: Array) -> dict[str, Array]:
        return {
            "centre": np.where(self._is_category, 0, states.mean(0, dtype=float)),
            "spread": np.where(self._is_category, 1, deviations(states)),
        }

    def design(self, fitted: dict[str, Array], states: Array) -> DenseDesign:
        constant = np.ones((len(states), 1))
        if self.expand is None:
            return DenseDesign(constant)
        standard = torch.from_numpy((states - fitted["centre"]) / fitted["spread"])
        return DenseDesign(np.hstack([constant, self.expand.forward(standard[None])[0].numpy()]))

    def torch_predict(self, fitted: dict[str, Tensor], states: Tensor) -> Tensor:
        design = torch.ones_like(states[:, :1], dtype=torch.float64)
        if self.expand is not None:
            standard = (states.double() - fitted["centre"]) / fitted["spread"]
            design = torch.cat([design, self.expand.forward(standard[None])[0].double()], 1)
        return design @ fitted["coefficients"]


class TabularBasis:
    """One cell for each state seen, and a last one for all others."""

    def fit(self, states: Array) -> dict[str, Array]:
        return {"states": states}

    def design(self, fitted: dict[str, Array], states: Array) -> CellDesign:
        return CellDesign(find(fitted["states"], states), len(fitted["states"]))

    def torch_predict(self, fitted: dict[str, Tensor], states: Tensor) -> Tensor:
        is_same = (states[:, None] == fitted["states"]).all(-1).int()
        return fitted["coefficients"][nn.functional.pad(is_same, (0, 1), value=1).argmax(1)]


class GaussianBasis:
    """Nyström features, so that a fit's cost grows with the rows and not with their cube."""

    def __init__(self, bandwidth: float | Sequence[float], landmarks: int) -> None:
        self._bandwidth, self._landmarks = np.asarray(bandwidth), landmarks

    def fit(self, states: Array) -> dict[str, Array]:
        centre, unit = states.mean(0, dtype=float), deviations(states) * self._bandwidth
        some = states[thinned(len(states), CANDIDATES_PER_LANDMARK * self._landmarks)]
        points = (some - centre) / unit
        chosen, factor = pick_landmarks(points, self._landmarks)
        whitening = np.linalg.inv(factor).T.copy()
        return {"centre": centre, "unit": unit, "landmarks": points[chosen], "whitening": whitening}

    def design(self, fitted: dict[str, Array], states: Array) -> DenseDesign:
        points = (states - fitted["centre"]) / fitted["unit"]
        features = gaussian_kernel(points, fitted["landmarks"]) @ fitted["whitening"]
        return DenseDesign(features, 1 - np.einsum("sf,sf->s", features, features))

    def torch_predict(self, fitted: dict[str, Tensor], states: Tensor) -> Tensor:
        points = (states.double() - fitted["centre"]) / fitted["unit"]
        exponent = -squared_distances(points, fitted["landmarks"]) / 2
        return exponent.clamp(-50, 0).exp() @ fitted["whitening"] @ fitted["coefficients"]
