"""How a policy asks for a mentor, and the store of the answers to one member."""

import numpy as np

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import ASK, Array
from trl_unlearn.core.state import State, as_arrays, as_tensors

# The `step` recorded for a demonstration, which predates training.
BEFORE_THE_RUN = -1


def ask_among(actions: Array) -> float:
    """Return what stands for an ask among encoded actions. `ASK` could be a continuous action."""
    return np.nan if actions.dtype.kind == "f" else ASK


def is_ask(actions: Array) -> Array:
    """Return whether each of these encoded actions is an ask."""
    return np.asarray(np.isnan(actions).any(-1) if actions.dtype.kind == "f" else actions == ASK)


class Answers:
    """An append-only table of (observation, action) answers, with when and why each was asked."""

    def __init__(self, codecs: Codecs) -> None:
        self._count, codec = 0, codecs.observations
        self._columns = {
            "observation": np.empty((0, codec.size), codec.dtype),
            "action": np.empty((0, *codecs.actions.shape), codecs.actions.dtype),
            **{name: np.empty(0, np.int64) for name in ("step", "user")},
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
