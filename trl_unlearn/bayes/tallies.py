"""What a fit records of its rows and people, in forms from which erased rows can be taken out."""

from dataclasses import dataclass

import numpy as np

from trl_unlearn.bayes.exposure import input_holders
from trl_unlearn.bayes.frames import Frame
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.state import State, as_arrays, as_tensors
from trl_unlearn.core.table import Table, find
from trl_unlearn.data.encoding import Counts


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


@dataclass(frozen=True)
class RowGradients:
    """Each row's gradient norm at the last fit, by fingerprint. Site removal takes out no more.

    After earlier removals a row may be predicted worse, and have a far larger gradient than it had.
    Taking that out would make the next rows worse still, and a run of requests would diverge.
    """

    prints: Array
    norms: Array

    def split(self, erased: Array) -> tuple[Array, "RowGradients"]:
        """Return the norms of the rows with these fingerprints, and the other rows."""
        places = find(erased, self.prints)
        others = RowGradients(np.delete(self.prints, places), np.delete(self.norms, places))
        return self.norms[places], others

    def state(self) -> State:
        return as_tensors({"prints": self.prints.view(np.int64), "strengths": self.norms})

    @classmethod
    def from_state(cls, state: State) -> "RowGradients":
        saved = as_arrays(state)
        return cls(saved["prints"].view(np.uint64), saved["strengths"])
