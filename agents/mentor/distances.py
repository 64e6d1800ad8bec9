"""The distances that a gate can measure, each as a linear map of the observation."""

from collections.abc import Callable, Sequence

import numpy as np

from trl_unlearn.agents.mentor.gate import FitMetrics
from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.asking import APART, gradient_metric, inverse_spread


def plain(units: Array, is_category: Array) -> FitMetrics:
    """Divide each entry by a fixed unit."""
    metric = np.diag(np.where(is_category, APART, 1 / units))
    return lambda remembered: [metric] * len(remembered)


def scaled(is_category: Array) -> FitMetrics:
    """Divide each entry by its spread among the remembered observations."""
    return lambda remembered: [
        np.diag(np.where(is_category, APART, inverse_spread(rows))) for rows in remembered
    ]


def learned(input_gradients: Callable[[], Array]) -> FitMetrics:
    """Scale, and then shorten the directions along which a network's choice changes least.

    It is linear and bounded, since a network's own features may put a strange state anywhere.
    """

    def fit(remembered: Sequence[Array]) -> list[Array]:
        scales = [inverse_spread(rows) for rows in remembered]
        paired = zip(scales, input_gradients(), strict=True)
        return [scale[:, None] * gradient_metric(own / scale) for scale, own in paired]

    return fit
