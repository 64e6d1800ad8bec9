"""Means of each member's metrics between two points of a curve."""

from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.core.state import State


class Averages:
    """Sums values by member and tag, until `take` returns their means and starts afresh."""

    def __init__(self, members: int) -> None:
        self._sums: list[dict[str, tuple[float, int]]] = [{} for _ in range(members)]

    def add(self, member: int, tag: str, total: float, count: int = 1) -> None:
        old_total, old_count = self._sums[member].get(tag, (0.0, 0))
        self._sums[member][tag] = (old_total + total, old_count + count)

    def take(self) -> list[Metrics]:
        taken, self._sums = self._sums, [{} for _ in self._sums]
        return [
            Metrics({tag: total / count for tag, (total, count) in own.items()}) for own in taken
        ]

    def member_state(self, member: int) -> State:
        return dict(self._sums[member])

    def load_member_state(self, member: int, state: State) -> None:
        self._sums[member] = dict(state)
