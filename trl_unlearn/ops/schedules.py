"""Values and events as functions of the step, so that a resumed run needs no state for them."""

import math

import numpy as np

from trl_unlearn.core.interfaces import Array


def exploration_rate(steps: Array, start: float, end: float, duration: float, warmup: int) -> Array:
    """1 during the warm-up, and otherwise a line from `start` at step 0 to `end` at `duration`."""
    progress = np.minimum(steps / duration, 1.0) if duration else 1.0
    return np.where(steps < warmup, 1.0, start + progress * (end - start))


def cosine(step: int, steps: int) -> float:
    """From 1 at step 0 down to 0 at `steps`."""
    return (1 + math.cos(math.pi * step / steps)) / 2


def next_multiple(step: int, period: int) -> int:
    return (step // period + 1) * period


def update_phases_by(step: int, period: int, warmup: int) -> int:
    """The multiples of `period` after the warm-up, up to `step`."""
    return step // period - min(step, warmup) // period


def has_grown(before: int, now: int, factor: float) -> bool:
    """Whether a power of `factor` lies between them.

    Work on all the rows that falls due only then costs, in total, a multiple of its last time.
    """
    return not before or int(math.log(before, factor)) < int(math.log(now, factor))
