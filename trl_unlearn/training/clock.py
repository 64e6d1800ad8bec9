"""The clock by which an agent trains, which may run ahead of its steps in the target."""

import bisect
import math
from dataclasses import dataclass

# The target steps that come before any extra training.
FIRST_STEPS = 64


@dataclass(frozen=True)
class Clock:
    """Adds `extra` ticks to a run of `steps`, an equal share with each doubling of its steps.

    Updates, target syncs and steps in a source go by ticks. Early steps get most of them, since
    those change most what is known of the target.
    """

    steps: int = 0
    extra: int = 0

    def ticks(self, step: int) -> int:
        if not self.extra or step <= FIRST_STEPS:
            return step
        share = math.log(step / FIRST_STEPS) / math.log(self.steps / FIRST_STEPS)
        return step + int(self.extra * share)

    def step_at(self, tick: int) -> int:
        """Return the first step by which the clock has reached this tick."""
        if not self.extra or self.steps <= FIRST_STEPS:
            return tick
        return bisect.bisect_left(range(tick), tick, key=self.ticks)
