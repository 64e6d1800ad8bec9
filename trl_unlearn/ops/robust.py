"""Ridge regression under Huber's loss, with held-out predictions and each group's influence."""

import numpy as np

from trl_unlearn.core.interfaces import Array

# A residual counts in full up to this many times the mean absolute one.
HUBER = 1.5
# The penalty is worth one row of whitened features, and this share of the rows.
RIDGE_SHARE = 1e-3
REWEIGHTINGS = 3


def huber_weights(residuals: Array) -> Array:
    """Return the weights under which squared error has the gradient of Huber's loss."""
    sizes = np.abs(residuals)
    bend = HUBER * sizes.sum() / max(len(sizes), 1) + 1e-12
    weights: Array = bend / np.maximum(sizes, bend)
    return weights


def _penalised_gram(weighted: Array, features: Array) -> Array:
    gram: Array = weighted.T @ features
    return gram + (1 + RIDGE_SHARE * len(features)) * np.eye(len(gram))


def huber_fit(features: Array, targets: Array) -> Array:
    """Return the coefficients of one output, by reweighted least squares from a fit of zero."""
    coefficients = np.zeros(features.shape[1])
    for _ in range(REWEIGHTINGS):
        weighted = features * huber_weights(targets - features @ coefficients)[:, None]
        coefficients = np.linalg.solve(_penalised_gram(weighted, features), targets @ weighted)
    return coefficients


def held_out_predictions(features: Array, targets: Array, split: int) -> Array:
    """Predict the rows before `split` from a fit to those after it, and the reverse."""
    first, second = slice(split), slice(split, None)
    return np.concatenate(
        [
            features[own] @ huber_fit(features[other], targets[other])
            for own, other in ((first, second), (second, first))
        ]
    )


def shrinkage(predictions: Array, targets: Array) -> float:
    """Return the factor from 0 to 1 by which held-out predictions best fit their targets."""
    weighted = predictions * huber_weights(targets - predictions)
    return float(np.clip(weighted @ targets / (weighted @ predictions + 1e-30), 0, 1))


def influences(features: Array, residuals: Array, groups: Array, count: int) -> Array:
    """Return how far a fit moves if each of `count` groups is left out, to first order."""
    weights = huber_weights(residuals)
    pulls = (np.bincount(groups, each, count) for each in features.T * (weights * residuals))
    curvature = _penalised_gram(features * (weights == 1)[:, None], features)
    moved: Array = -np.linalg.solve(curvature, np.array([*pulls])).T
    return moved


def whitening(columns: Array, least: float) -> Array:
    """Return the matrix that makes columns orthonormal over the rows, one after another.

    A column is dropped, and its own column of the matrix is zero, if the earlier ones leave less
    than `least` of it. So any first few of the results span the first few columns.
    """
    gram = columns.T @ columns / len(columns)
    basis: Array = np.zeros_like(gram)
    for at, unit in enumerate(np.eye(len(gram))):
        rest = unit - basis @ (basis.T @ gram[:, at])
        if (size := rest @ gram @ rest) > least**2:
            basis[:, at] = rest / np.sqrt(size)
    return basis
