"""The progress report that a training callback receives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """One seed's state at a logged step. `metrics` has the last value of each TensorBoard tag."""

    seed: int
    step: int
    steps: int
    metrics: Mapping[str, float]


# Returning False stops the run with a checkpoint.
Callback = Callable[[Report], bool | None]
