"""Deterministic quadrature for expectations under a standard normal."""

import functools
from typing import Literal

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from trl_unlearn.core.interfaces import Array

Fineness = Literal["coarse", "usual", "fine"]
# How many nodes there are in one dimension, and in more.
COUNTS = {"coarse": (5, 16), "usual": (48, 128), "fine": (256, 1024)}


def normal_nodes(
    dimensions: int, fineness: Fineness, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return points `[nodes, dimensions]` and weights, which integrate quadratics exactly."""
    points, weights = _nodes(dimensions, fineness)
    return torch.tensor(points, device=device), torch.tensor(weights, device=device)


@functools.lru_cache(maxsize=16)
def _nodes(dimensions: int, fineness: Fineness) -> tuple[Array, Array]:
    if dimensions > 1:
        points = even_draws(dimensions, COUNTS[fineness][1])
        return points, np.full(len(points), 1 / len(points))
    if fineness == "coarse":
        points, weights = special.roots_hermitenorm(COUNTS[fineness][0])
    else:  # Gauss-Hermite's nodes are too far apart for a sigmoid under a wide Gaussian.
        points = np.linspace(-6.5, 6.5, COUNTS[fineness][0])
        weights = np.exp(-(points**2) / 2)
    weights = weights / weights.sum()
    return points[:, None] / np.sqrt(weights @ points**2), weights


def even_draws(dimensions: int, count: int) -> Array:
    """Return `count` or more antithetic Sobol normals, whose covariance is exactly the identity."""
    sobol = stats.qmc.Sobol(dimensions, seed=0)
    half = special.ndtri(sobol.random_base2((max(count // 2, 2 * dimensions) - 1).bit_length()))
    half = half.clip(-8, 8)
    half = np.linalg.solve(np.linalg.cholesky(half.T @ half / len(half)), half.T).T
    return np.concatenate([half, -half])
