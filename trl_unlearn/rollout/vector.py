"""Copies of an environment that are stepped together."""

from collections.abc import Callable, Sequence
from typing import Any

from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.state import State
from trl_unlearn.rollout.env_runner import EnvRunner, Step

Stepped = tuple[Step, tuple[float, int] | None]


class SyncVectorEnv:
    """Steps env runners in turn. Each resets itself, so that no record spans two episodes."""

    def __init__(self, runners: Sequence[EnvRunner]) -> None:
        self.runners = runners

    def __len__(self) -> int:
        return len(self.runners)

    def begin(self) -> None:
        """Make the first copy's first reset now. It is not made again."""
        self.runners[0].observe()

    def observe(self) -> list[Array]:
        seen = []
        try:
            for runner in self.runners:
                seen.append(runner.observe())
        except (RunError, UserError) as error:
            raise RunError(f"in {runner.name}, {error}") from error
        return seen

    def step(self, actions: Sequence[Any]) -> list[Stepped]:
        stepped = []
        try:
            for runner, action in zip(self.runners, actions, strict=True):
                stepped.append(runner.step(action))
        except (RunError, UserError) as error:
            raise RunError(f"in {runner.name}, {error}") from error
        return stepped

    def begin_step(self, actions: Sequence[Any]) -> Callable[[], list[Stepped]]:
        return lambda: self.step(actions)

    def catastrophes(self) -> list[int | None]:
        return [runner.catastrophes for runner in self.runners]

    def state(self, index: int) -> State:
        return self.runners[index].state()

    def load_state(self, index: int, state: State) -> None:
        self.runners[index].load_state(state)
