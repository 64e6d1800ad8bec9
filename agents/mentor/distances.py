"""The distances that a gate can measure, each as a linear map of the observation."""

from collections.abc import Callable

import numpy as np

from trl_unlearn.agents.mentor.gate import FitMetrics
from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops import asking


def plain(units: Array, is_category: Array, standardise: bool) -> FitMetrics:
    """Divide each entry by a fixed unit."""
    metric = _diagonal(1 / units, is_category, standardise)
    return lambda remembered: [metric] * len(remembered)


def scaled(is_category: Array, standardise: bool) -> FitMetrics:
    """Divide each entry by its spread among the remembered observations."""
    return lambda remembered: [
        _diagonal(_scales(rows, standardise), is_category, standardise) for rows in remembered
    ]


def learned(input_gradients: Callable[[], Array], standardise: bool) -> FitMetrics:
    """Scale, and then shorten the directions along which a network's choice changes least.

    It is linear and bounded, since a network's own features may put a strange state anywhere.
    """

    def metric(rows: Array, gradients: Array) -> Array:
        scale, rotation = _scales(rows, standardise), np.eye(rows.shape[1])
        # An entry that must match exactly is mixed with no other, which it would round away.
        if (mixed := scale < asking.APART).any():
            own = (gradients / scale).compress(mixed, 1)
            rotation[np.ix_(mixed, mixed)] = asking.gradient_metric(own)
        return scale[:, None] * rotation

    return lambda remembered: list(map(metric, remembered, input_gradients()))


def _scales(rows: Array, standardise: bool) -> Array:
    return asking.inverse_spread(rows) if standardise else asking.floored_inverse_spread(rows)


def _diagonal(scales: Array, is_category: Array, standardise: bool) -> Array:
    return np.diag(np.where(is_category, asking.APART if standardise else asking.FAR, scales))
