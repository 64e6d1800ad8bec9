"""A radial-basis network: the softmax of its outputs weighs a state's nearest prototypes."""

import math
import warnings

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor, nn

from trl_unlearn.core.interfaces import Array


class Prototypes(nn.Module):
    """A linear layer: minus the squared distances, but for a term that the softmax drops."""

    mean: Tensor

    def __init__(self, input_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        self.layer = nn.Linear(math.prod(input_shape), outputs)
        self.register_buffer("mean", torch.zeros(math.prod(input_shape)))

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.layer(features.flatten(1) - self.mean)
        return logits


def fit_prototypes(
    features: Array, count: int, sharpness: float, rng: np.random.Generator
) -> dict[str, Tensor]:
    """Fit the weights of `Prototypes`, by k-means on standardised features."""
    mean, deviation = features.mean(0, dtype=float), features.std(0, dtype=float)
    scale = np.where(deviation > 0, deviation, 1.0)
    points = (features - mean) / scale
    distinct = np.unique(points, axis=0)
    first = rng.choice(distinct, count, replace=len(distinct) < count)
    with warnings.catch_warnings(action="ignore"):  # A prototype that no point is nearest to.
        centres, nearest = kmeans2(points, first, iter=25, minit="matrix")
    spread = max(np.square(points - centres[nearest]).sum(1).mean(), 1e-3)
    precision = sharpness / (4 * spread)
    weights = {
        "mean": mean,
        "layer.weight": 2 * precision * centres / scale,
        "layer.bias": -precision * np.square(centres).sum(1),
    }
    return {name: torch.from_numpy(values) for name, values in weights.items()}
