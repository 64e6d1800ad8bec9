"""What `forget` asks of a run's learner."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from trl_unlearn.api.setup import Setup
from trl_unlearn.core.state import State


class Revised(NamedTuple):
    """`setup` writes the run again from step 0 to `step`. `kept` are the old files that hold.

    `cost` goes into the receipt, and `told` to the operator alone. Both have counts to be summed
    over seeds, but for a `replay_probability`.
    """

    setup: Setup
    step: int
    kept: Collection[Path]
    cost: State
    told: State


class Revision(Protocol):
    """One seed of a stored run, which it does not change."""

    relative_to: str

    def knows(self, users: frozenset[str]) -> set[str]:
        """Those who have come, or are yet to."""

    def replays_alike(self, users: frozenset[str]) -> bool:
        """Whether other people's episodes can be played the same way again."""

    def without(self, users: frozenset[str], coins: np.random.Generator) -> Revised: ...
