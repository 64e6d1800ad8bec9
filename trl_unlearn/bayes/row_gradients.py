"""The norm of each row's gradient when the posterior was last fitted to the rows."""

from dataclasses import dataclass

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.state import State, as_arrays, as_tensors
from trl_unlearn.core.table import find


@dataclass(frozen=True)
class RowGradients:
    """Gradient norms by the rows' fingerprints. Site removal takes out no more of a row.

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
