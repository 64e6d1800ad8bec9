"""Counts of a model's rows and people, from which erased rows can be subtracted."""

from dataclasses import dataclass

import numpy as np

from trl_unlearn.bayes.encoding import Counts
from trl_unlearn.bayes.exposure import input_holders
from trl_unlearn.bayes.frames import Frame
from trl_unlearn.core.table import Table


@dataclass(frozen=True)
class Tallies:
    """The people in each category and in each input's groups, and the target's hashed values."""

    holders: Counts
    input_holders: list[int]
    target_buckets: list[int]

    @classmethod
    def of(cls, table: Table, frame: Frame) -> "Tallies":
        encoder = frame.encoder
        return cls(
            encoder.holders(table), input_holders(frame, table), encoder.target_buckets(table)
        )

    def less(self, gone: "Tallies") -> "Tallies":
        """Subtract the tallies of some people, which must cover all of their rows."""
        return Tallies(
            counts_less(self.holders, gone.holders),
            np.subtract(self.input_holders, gone.input_holders).tolist(),
            np.subtract(self.target_buckets, gone.target_buckets).tolist(),
        )


def counts_less(counts: Counts, gone: Counts) -> Counts:
    return {name: np.subtract(each, gone[name]).tolist() for name, each in counts.items()}
