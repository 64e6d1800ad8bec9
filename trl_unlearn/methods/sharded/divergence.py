"""Notices when the values that were learned from a log have left the range of any return."""

from collections.abc import Sequence

import numpy as np

from trl_unlearn.core.log import Log
from trl_unlearn.ops.offline import possible_values

# Values may overshoot by this share of the range, as those of a sound fit near its end do.
SLACK = 0.1


def value_range(log: Log, gamma: float) -> tuple[float, float]:
    """Return the least and the greatest value that the log's rewards allow."""
    rewards, longest = log.steps["reward"], int(np.bincount(log.steps["episode"]).max())
    return possible_values(float(rewards.min()), float(rewards.max()), gamma, longest)


def divergence(mean_values: Sequence[float], low: float, high: float) -> str | None:
    """Say how the shards' mean values are impossible, or return None if they are not."""
    slack = SLACK * (high - low)
    wild = [each for each in mean_values if not low - slack <= each <= high + slack]
    if not (wild and slack):  # Without any reward, values have no scale.
        return None
    # The range's ends are left out, since each gives away one person's reward.
    worst = max(wild, key=abs)
    return (
        f"the values of {len(wild)} of its {len(mean_values)} shards have diverged: their mean has "
        f"reached {worst:.3g}, which no rewards in the log can add up to"
    )
