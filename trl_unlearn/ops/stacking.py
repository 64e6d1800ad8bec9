"""Stacking: the convex combination of predictors with the least squared error."""

import numpy as np
from scipy.optimize import nnls

from trl_unlearn.core.interfaces import Array

# Added to the diagonal, so that predictors with equal errors get equal weights.
JITTER = 1e-6


def best_mix(products: Array) -> Array:
    """Return non-negative weights that sum to 1, given the mean products of predictors' errors."""
    count = len(products)
    scaled = products / max(products.trace(), 1e-300) + JITTER * np.eye(count)
    # Least squares with the sum as one more row has the constrained solution's direction.
    system = np.vstack([np.linalg.cholesky(scaled).T, np.ones(count)])
    weights: Array = nnls(system, np.eye(count + 1)[-1])[0]
    return weights / float(weights.sum())
