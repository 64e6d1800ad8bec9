"""Exact regret, in a task whose model is known."""

import numpy as np

from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.records import Transitions
from trl_unlearn.core.state import State
from trl_unlearn.ops import planning


class Regret:
    """Sums how much worse than the best action each of a member's actions was."""

    def __init__(
        self, model: planning.Mdp, horizon: int, codec: ObservationCodec, members: int
    ) -> None:
        self._model, self._codec = model, codec
        self._values = planning.optimal_values(model, horizon)
        # Each member's regret, its episode, and the steps that it has taken in that.
        self._progress = [(0.0, 0, 0)] * members

    def add(self, transitions: Transitions) -> None:
        """Add the target's next steps. Each member has one copy of the target."""
        states = self._codec.state_numbers(transitions.observation[:, :, 0].numpy())
        for member, (total, current, taken) in enumerate(self._progress):
            steps = []
            for episode in transitions.episode[member, :, 0].tolist():
                steps.append(taken if episode == current else 0)
                current, taken = episode, steps[-1] + 1
            actions = transitions.action[member, :, 0].numpy()
            chosen = np.array(steps), states[member], actions
            # One at a time, so that the sum does not depend on how the steps were grouped.
            for gap in planning.optimality_gaps(self._model, self._values, *chosen).tolist():
                total += gap
            self._progress[member] = total, current, taken

    def of(self, member: int) -> float:
        return self._progress[member][0]

    def member_state(self, member: int) -> State:
        return {"progress": self._progress[member]}

    def load_member_state(self, member: int, state: State) -> None:
        self._progress[member] = tuple(state["progress"])
