"""The features that a planner fits in: linear ones, a table's cells, or a kernel's."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.agents.nn.features import Features
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.kernels import gaussian_kernel, pick_landmarks, squared_distances
from trl_unlearn.ops.ridge import CellDesign, DenseDesign, RidgeDesign
from trl_unlearn.ops.rows import LIMIT, centres_and_spreads, deviations, distinct, find, thinned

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


def _fit_scales(states: Array, has_units: Array) -> dict[str, Array]:
    """Return each entry's `centre` and `spread`, and the `reach` from there that it is clipped to.

    A constant has no reach, and so is read as 0: any scale for it would depend on its units.
    """
    centre, spread = states.mean(0, dtype=float), deviations(states)
    if not has_units.any():
        return {"centre": centre, "spread": spread}
    centre[has_units], spread[has_units] = centres_and_spreads(states[:, has_units])
    reach = np.where(has_units, LIMIT * spread, np.finfo(np.float32).max.item())
    return {"centre": centre, "spread": np.where(spread > 0, spread, 1.0), "reach": reach}


def _centred(fitted: Mapping[str, Any], states: Any) -> Any:
    """Return the states, an array or a tensor, less their centre and within their reach."""
    centred = states - fitted["centre"]
    return centred.clip(-fitted["reach"], fitted["reach"]) if "reach" in fitted else centred


class Linear(nn.Module):
    """A constant, one-hot categories and standardised numbers."""

    def __init__(self, codec: ObservationCodec, has_units: Array) -> None:
        super().__init__()
        self._is_category, self._has_units = codec.is_category, has_units
        self.expand = None if is_one_category(codec) else Features(codec)

    def fit(self, states: Array) -> dict[str, Array]:
        scales = _fit_scales(states, self._has_units)
        scales["centre"][self._is_category], scales["spread"][self._is_category] = 0, 1
        return scales

    def design(self, fitted: dict[str, Array], states: Array) -> DenseDesign:
        constant = np.ones((len(states), 1))
        if self.expand is None:
            return DenseDesign(constant)
        standard = torch.from_numpy(_centred(fitted, states) / fitted["spread"])
        return DenseDesign(np.hstack([constant, self.expand.forward(standard[None])[0].numpy()]))

    def torch_predict(self, fitted: dict[str, Tensor], states: Tensor) -> Tensor:
        design = torch.ones_like(states[:, :1], dtype=torch.float64)
        if self.expand is not None:
            standard = _centred(fitted, states.double()) / fitted["spread"]
            design = torch.cat([design, self.expand.forward(standard[None])[0].double()], 1)
        return design @ fitted["coefficients"]


class TabularBasis:
    """One cell for each state seen, and a last one for all others."""

    def fit(self, states: Array) -> dict[str, Array]:
        return {"states": distinct(states)[0]}

    def design(self, fitted: dict[str, Array], states: Array) -> CellDesign:
        return CellDesign(find(fitted["states"], states), len(fitted["states"]))

    def torch_predict(self, fitted: dict[str, Tensor], states: Tensor) -> Tensor:
        is_same = (states[:, None] == fitted["states"]).all(-1).int()
        return fitted["coefficients"][nn.functional.pad(is_same, (0, 1), value=1).argmax(1)]


class GaussianBasis:
    """Nyström features, so that a fit's cost grows with the rows and not with their cube."""

    def __init__(
        self, bandwidth: float | Sequence[float], landmarks: int, has_units: Array
    ) -> None:
        self._has_units = has_units
        self._bandwidth, self._landmarks = np.asarray(bandwidth), landmarks

    def fit(self, states: Array) -> dict[str, Array]:
        scales = _fit_scales(states, self._has_units)
        scales["unit"] = scales.pop("spread") * self._bandwidth
        some = states[thinned(len(states), CANDIDATES_PER_LANDMARK * self._landmarks)]
        points = _centred(scales, some) / scales["unit"]
        chosen, factor = pick_landmarks(points, self._landmarks)
        whitening = np.linalg.inv(factor).T.copy()
        return scales | {"landmarks": points[chosen], "whitening": whitening}

    def design(self, fitted: dict[str, Array], states: Array) -> DenseDesign:
        points = _centred(fitted, states) / fitted["unit"]
        features = gaussian_kernel(points, fitted["landmarks"]) @ fitted["whitening"]
        return DenseDesign(features, 1 - np.einsum("sf,sf->s", features, features))

    def torch_predict(self, fitted: dict[str, Tensor], states: Tensor) -> Tensor:
        points = _centred(fitted, states.double()) / fitted["unit"]
        exponent = -squared_distances(points, fitted["landmarks"]) / 2
        return exponent.clamp(-50, 0).exp() @ fitted["whitening"] @ fitted["coefficients"]
