"""The units that privacy protects: single pairs, or all of a user's."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trl_unlearn.core.interfaces import Array


@dataclass(frozen=True)
class PrivacyUnits:
    """Maps pairs to the units that own them. `rows` lists the pairs, sorted by owner.

    With `most_sampled`, a batch has at most that many of a unit's pairs.
    """

    owners: Array
    rows: Array
    count: int
    most_sampled: int | None = None

    @classmethod
    def from_keys(cls, keys: Array, most_sampled: int | None = None) -> "PrivacyUnits":
        distinct, owners = np.unique(keys, return_inverse=True)
        return cls(owners, np.argsort(owners, kind="stable"), len(distinct), most_sampled)

    @property
    def are_pairs(self) -> bool:
        return self.count == len(self.owners)

    @cached_property
    def shares(self) -> Array:
        """Each pair's weight: a unit's pairs in a batch add up to 1, however many there are."""
        sizes = np.bincount(self.owners).clip(1, self.most_sampled)
        shares: Array = (1 / sizes[self.owners]).astype(np.float32)
        return shares

    def sample(self, rate: float, rng: np.random.Generator) -> Array:
        """Return the rows of a Poisson sample: each unit is in or out by a coin of its own."""
        drawn = rng.random(self.count) < rate
        rows: Array = self.rows[drawn[self.owners[self.rows]]]
        if self.most_sampled is not None:
            owners = self.owners[rows]
            shuffled = rows[np.lexsort((rng.random(len(rows)), owners))]
            ranks = np.arange(len(rows)) - np.searchsorted(owners, owners)
            rows = shuffled[ranks < self.most_sampled]
        return rows
