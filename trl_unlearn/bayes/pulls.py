"""How hard each row pulled on the posterior when it was last fitted to them."""

from dataclasses import dataclass

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.state import State, as_arrays, as_tensors
from trl_unlearn.core.table import find


@dataclass(frozen=True)
class Pulls:
    """Site removal takes out no more than this of a row.

    After earlier removals a row may be predicted worse, and seem to pull far harder than it did.
    Taking that out would make the next rows worse still, and a run of requests would diverge.
    """

    prints: Array
    strengths: Array

    def split(self, erased: Array) -> tuple[Array, "Pulls"]:
        """The strengths of the rows with these prints, and the other rows."""
        places = find(erased, self.prints)
        others = Pulls(np.delete(self.prints, places), np.delete(self.strengths, places))
        return self.strengths[places], others

    def state(self) -> State:
        return as_tensors({"prints": self.prints.view(np.int64), "strengths": self.strengths})

    @classmethod
    def from_state(cls, state: State) -> "Pulls":
        saved = as_arrays(state)
        return cls(saved["prints"].view(np.uint64), saved["strengths"])
