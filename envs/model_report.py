"""The exact score of a greedy policy, in a task that lists its outcomes."""

from collections.abc import Callable

import numpy as np

from trl_unlearn.core.interfaces import Array, Metrics
from trl_unlearn.ops.planning import Mdp, optimal_value, policy_value


class ModelReport:
    """Scores `q_values`, a map from states `[n, 1]` to `[members, n, actions]`."""

    def __init__(self, model: Mdp, horizon: int, q_values: Callable[[Array], Array]) -> None:
        self._model, self._horizon, self._q_values = model, horizon, q_values
        self._random = self._value(np.zeros(len(model.start), int), exploration=1.0)
        self._room = optimal_value(model, horizon) - self._random

    def _value(self, actions: Array, exploration: float = 0.0) -> float:
        throughout = np.broadcast_to(actions, (self._horizon, len(actions)))
        return policy_value(self._model, throughout, exploration)

    def __call__(self) -> list[Metrics]:
        greedy = self._q_values(np.arange(len(self._model.start))[:, None]).argmax(-1)
        gains = [self._value(actions) - self._random for actions in greedy]
        has_room = self._room > 1e-9
        return [Metrics({"eval/optimality": own / self._room} if has_room else {}) for own in gains]
