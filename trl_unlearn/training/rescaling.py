"""Fits a network's units to the steps that it learns from, again and again as they grow."""

from collections.abc import Sequence

import numpy as np

from trl_unlearn.agents.nn.units import Units
from trl_unlearn.core.interfaces import Rows
from trl_unlearn.ops.scaling import reward_size
from trl_unlearn.ops.schedules import has_grown, next_multiple

# A fit falls due when the steps have grown by this factor, or by this many.
GROWTH, LONGEST_WAIT = 1.1, 2_000
# The observations that a fit reads from the target, and from each source: fewer if they are wide.
LEAST_ROWS, MOST_ROWS, MOST_CELLS = 64, 8_192, 2**21


def is_refit_due(before: int, now: int) -> bool:
    return has_grown(before, now, GROWTH) or next_multiple(before, LONGEST_WAIT) <= now


def refit(units: Units, member: int, data: Sequence[Rows], has_start: bool) -> None:
    """Fit a member's units to its own rows alone, which keeps a shard's deletion exact.

    `data` is the target's rows and then each source's. Pretrained weights are worth nothing on
    inputs that are scaled another way, so a network that `has_start` keeps each scale that can
    still tell its values apart.
    """
    if units.has_inputs:
        most = min(max(MOST_CELLS // units.mean.shape[-1], LEAST_ROWS), MOST_ROWS)
        seen = [rows.some_observations(member, most) for rows in data]
        target = seen[0] if len(seen) > 1 and len(seen[0]) >= LEAST_ROWS else None
        units.fit_inputs(member, np.concatenate(seen), has_start, target)
    # The values are the target's, so a source's rewards count only until it has paid one.
    if size := next(filter(None, (reward_size(rows.rewards(member)) for rows in data)), 0):
        units.reward_scale[member] = size
