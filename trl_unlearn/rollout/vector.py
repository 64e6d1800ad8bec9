"""Lanes that are stepped together."""

from collections.abc import Sequence
from typing import Protocol

from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.state import State
from trl_unlearn.rollout.env_runner import EnvRunner, Step

Stepped = tuple[Step, tuple[float, int] | None]


class VectorEnv(Protocol):
    def __len__(self) -> int: ...

    def begin(self) -> None:
        """Make the first lane's first reset now. It is not made again."""

    def observe(self) -> list[Array]: ...

    def step(self, actions: Sequence[int]) -> list[Stepped]: ...

    def catastrophes(self) -> list[int | None]: ...

    def state(self, lane: int) -> State: ...

    def load_state(self, lane: int, state: State) -> None: ...


class SyncVectorEnv:
    def __init__(self, lanes: Sequence[EnvRunner]) -> None:
        self.lanes = lanes

    def __len__(self) -> int:
        return len(self.lanes)

    def begin(self) -> None:
        self.lanes[0].observe()

    def observe(self) -> list[Array]:
        seen = []
        try:
            for lane in self.lanes:
                seen.append(lane.observe())
        except (RunError, UserError) as error:
            raise RunError(f"in {lane.name}, {error}") from error
        return seen

    def step(self, actions: Sequence[int]) -> list[Stepped]:
        stepped = []
        try:
            for lane, action in zip(self.lanes, actions, strict=True):
                stepped.append(lane.step(action))
        except (RunError, UserError) as error:
            raise RunError(f"in {lane.name}, {error}") from error
        return stepped

    def catastrophes(self) -> list[int | None]:
        return [lane.catastrophes for lane in self.lanes]

    def state(self, lane: int) -> State:
        return self.lanes[lane].state()

    def load_state(self, lane: int, state: State) -> None:
        self.lanes[lane].load_state(state)
