"""What several fits spend together, and what one fit's guarantee says of several people."""

import math
from collections.abc import Sequence

import numpy as np

from trl_unlearn.privacy import accounting
from trl_unlearn.privacy.plan import BIN_DELTA_SHARE, Plan

GAUSSIAN = ("dp_sgd", "pursuit", "disjoint_batches")


def total_of(plans: Sequence[Plan]) -> tuple[float, float]:
    """Return the epsilon and delta of all these fits, each for its whole budget.

    Their Gaussian releases compose by the accountant, so epsilon grows about as the root of their
    number. Counts, and fits by any other mechanism, are simply added.
    """
    delta, budgets = math.fsum(each.delta for each in plans), [each.budget or 0 for each in plans]
    if not (noised := [each for each in plans if each.mechanism in GAUSSIAN]):
        return math.fsum(budgets), delta
    added = math.fsum(
        each.count_epsilon if each.mechanism in GAUSSIAN else budget
        for each, budget in zip(plans, budgets, strict=True)
    )
    # The rest of delta, and as much of epsilon, pays for a scaling's bin that one unit is alone in.
    left = (1 - BIN_DELTA_SHARE) * math.fsum(each.delta for each in noised)
    curve = np.sum([each.renyi_curve() for each in noised], 0)
    if all(each.mechanism == "dp_sgd" and each.sample_rate == 1 for each in noised):
        epsilon = accounting.gaussian_epsilon(math.inf, 0, left, curve[0] / accounting.ORDERS[0])
    else:
        epsilon = accounting.from_rdp(curve, left)
    return min(added + epsilon + delta, math.fsum(budgets)), delta


def group_privacy(epsilon: float, delta: float, people: int) -> tuple[float, float]:
    """Return the guarantee for this many people at once. A delta of 1 promises nothing."""
    log_factor = np.logaddexp.reduce(epsilon * np.arange(people))
    return people * epsilon, min(1.0, delta * math.exp(min(log_factor, 700)))
