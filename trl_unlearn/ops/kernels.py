"""The Gaussian kernel, on points that are already divided by its bandwidth."""

import numpy as np
from torch import Tensor

from trl_unlearn.core.interfaces import Array

# Landmarks are added until no point has more unexplained variance than this.
EXPLAINED = 1e-4


def gaussian_kernel(points: Array, others: Array) -> Array:
    exponent: Array = points @ others.T
    exponent -= np.square(points).sum(1, keepdims=True) / 2
    exponent -= np.square(others).sum(1) / 2
    # Cut off, since arithmetic on subnormal numbers is a hundred times slower.
    np.exp(exponent.clip(-50, 0, out=exponent), out=exponent)
    return exponent


def pick_landmarks(points: Array, most: int) -> tuple[Array, Array]:
    """Pick up to `most` landmarks by pivoted Cholesky: each is the point explained worst so far.

    Return their indices, and the lower Cholesky factor of their kernel matrix.
    """
    factor = np.zeros((min(most, len(points)), len(points)))
    unexplained, chosen = np.ones(len(points)), list[int]()
    while len(chosen) < len(factor) and unexplained.max() > EXPLAINED:
        pivot, done = int(unexplained.argmax()), factor[: len(chosen)]
        column = gaussian_kernel(points[pivot, None], points)[0] - done[:, pivot] @ done
        factor[len(chosen)] = column / np.sqrt(unexplained[pivot])
        unexplained -= np.square(factor[len(chosen)])
        chosen.append(pivot)
    return np.array(chosen), np.tril(factor[: len(chosen), chosen].T)


def squared_distances(points: Tensor, others: Tensor) -> Tensor:
    """Return the squared distance of each pair of rows. It is precise only near the origin."""
    return points.square().sum(1, keepdim=True) - 2 * points @ others.T + others.square().sum(1)
