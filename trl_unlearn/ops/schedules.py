"""Values and events as functions of the step, so that a resumed run needs no state for them."""

import math

import numpy as np

from trl_unlearn.core.interfaces import Array


def exploration_rate(steps: Array, start: float, end: float, duration: float, warmup: int) -> Array:
    """Return epsilon: 1 in the warm-up, else linear from `start` at 0 to `end` at `duration`."""
    progress = np.minimum(steps / duration, 1.0) if duration else 1.0
    return np.where(steps < warmup, 1.0, start + progress * (end - start))


def cosine(step: int, steps: int) -> float:
    """Return the cosine decay from 1 at step 0 to 0 at `steps`."""
    return (1 + math.cos(math.pi * step / steps)) / 2


def next_multiple(step: int, period: int) -> int:
    return (step // period + 1) * period


def update_phases_by(step: int, period: int, warmup: int) -> int:
    """Count the multiples of `period` after the warm-up, up to `step`."""
    return step // period - min(step, warmup) // period


def has_grown(before: int, now: int, factor: float) -> bool:
    """Return whether a power of `factor` lies between two sizes.

    Refitting on all the rows only at those times costs, in total, a multiple of the last refit.
    """
    return not before or int(math.log(before, factor)) < int(math.log(now, factor))
