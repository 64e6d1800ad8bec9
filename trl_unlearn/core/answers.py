"""The store of a mentor's answers to one member."""

import numpy as np

from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.state import State, as_arrays, as_tensors

# The `step` recorded for a demonstration, which predates training.
BEFORE_THE_RUN = -1


class Answers:
    """An append-only table of (observation, action) answers, with when and why each was asked."""

    def __init__(self, codec: ObservationCodec) -> None:
        self._count = 0
        self._columns = {
            "observation": np.empty((0, codec.size), codec.dtype),
            **{name: np.empty(0, np.int64) for name in ("action", "step", "user")},
            **{name: np.empty(0, bool) for name in ("is_check", "is_unfamiliar")},
        }

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> Array:
        return self._columns[name][: self._count]

    def add(self, count: int, observation: Array, **values: Array | int) -> None:
        """Append `count` answers. Any action mask after an observation is left out."""
        values["observation"] = observation[..., : self._columns["observation"].shape[1]]
        end = self._count + count
        for name, column in self._columns.items():
            if end > len(column):
                column = self._columns[name] = np.resize(column, (2 * end, *column.shape[1:]))
            column[self._count : end] = values[name]
        self._count = end

    def state(self) -> State:
        return as_tensors({name: self[name] for name in self._columns})

    def load_state(self, state: State) -> None:
        self._columns, self._count = as_arrays(state), len(state["action"])
