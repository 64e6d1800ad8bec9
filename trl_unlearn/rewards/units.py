"""The units that privacy protects: single pairs, or all of a user's."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trl_unlearn.core.interfaces import Array


@dataclass(frozen=True)
class Units:
    """Who owns each pair. `rows` lists the pairs, with each owner's together, in rising order."""

    owners: Array
    rows: Array
    count: int

    @classmethod
    def from_keys(cls, keys: Array) -> "Units":
        distinct, owners = np.unique(keys, return_inverse=True)
        return cls(owners, np.argsort(owners, kind="stable"), len(distinct))

    @property
    def are_pairs(self) -> bool:
        return self.count == len(self.owners)

    @cached_property
    def shares(self) -> Array:
        """Each pair's weight: a unit's pairs add up to 1, however many there are."""
        return (1 / np.bincount(self.owners)[self.owners]).astype(np.float32)

    def sample(self, rate: float, rng: np.random.Generator) -> Array:
        """Poisson sampling: each unit's pairs are all in or all out, by a coin of its own."""
        drawn = rng.random(self.count) < rate
        rows: Array = self.rows[drawn[self.owners[self.rows]]]
        return rows
