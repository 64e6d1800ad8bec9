"""What `forget` asks of a run's learner."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from trl_unlearn.core.state import State
from trl_unlearn.training.setup import Setup


class Erasure(NamedTuple):
    """How a Bayesian run is asked to forget."""

    rows: str | os.PathLike[str] | None = None
    method: str = "auto"
    threshold: float | None = None


class Revised(NamedTuple):
    """`setup` writes the run again from step 0 to `step`. `kept` are the old files that hold.

    `cost` and `told` go to the operator alone. Both have counts to be summed over seeds, but for a
    `replay_probability`. `claim` goes into the receipt, and has a `reason` if it is not exact.
    """

    setup: Setup
    step: int
    kept: Collection[Path]
    cost: State
    told: State
    claim: Mapping[str, Any] = {}


class Revision(Protocol):
    """One seed of a stored run, which it does not change."""

    relative_to: str

    def knows(self, users: frozenset[str]) -> set[str]:
        """Those who have come, or are yet to."""

    def without(self, users: frozenset[str], coins: np.random.Generator) -> Revised: ...
