"""How the layers that may not import each other fit together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

    from trl_unlearn.core.arrays import Backend
    from trl_unlearn.core.records import Batch, Steps, Transitions, Weighted
    from trl_unlearn.core.state import State

Array = NDArray[Any]

# From an environment, its name for a person, and its own observation to an action's index. It
# raises `MentorError`.
Mentor = Callable[[Any, str, Any], int]
# What a policy with a gate gives in place of an action's index.
ASK = -1


@dataclass
class Metrics:
    """One member's values to log, by TensorBoard tag. Images are `[height, width, 3]` bytes.

    A series is a whole curve, from step 1, in which NaN is a gap.
    """

    scalars: dict[str, float] = field(default_factory=dict)
    images: dict[str, NDArray[np.uint8]] = field(default_factory=dict)
    series: dict[str, list[float]] = field(default_factory=dict)

    def update(self, other: "Metrics") -> None:
        self.scalars |= other.scalars
        self.images |= other.images
        self.series |= other.series


class Stateful(Protocol):
    """Saves and loads one member at a time, so that each member has a folder of its own."""

    def member_state(self, member: int) -> "State": ...

    def load_member_state(self, member: int, state: "State") -> None: ...


class Policy(Protocol):
    """`step` counts from the episode's start. Only a plan for a fixed horizon heeds it."""

    def q_values(self, observations: Array, step: int = 0) -> Array: ...

    def act(self, observations: Array, step: int = 0) -> Array:
        """Encoded observations `[members, n, size]` to action indices `[members, n]`."""


@runtime_checkable
class ActionValues(Protocol):
    """What a policy has besides `act`, if it chooses among discrete actions by their values."""

    def q_values(self, observations: Array, step: int = 0) -> Array:
        """Return each action's value, `[members, n, actions]`."""


class Weights(Stateful, Protocol):
    def weights(self, member: int) -> dict[str, "Tensor"]:
        """What may be shipped."""


class Learner(Weights, Protocol):
    def update(
        self, target: "Batch", sources: Sequence["Weighted"], updates: int
    ) -> dict[str, "Tensor"]:
        """Take `updates` gradient steps, each on its share of the rows.

        Returns measurements by tag, each `[members, updates]`.
        """

    def sync_target_network(self) -> None: ...

    def errors(self, rows: "Batch") -> Array:
        """Each expert's prediction less the label, `[members, rows, experts]`."""

    def trust(self, weights: Array) -> None:
        """Mix the experts by these, `[members, experts]`."""


class Planner(Weights, Protocol):
    """It learns from all its rows at once, one member at a time."""

    def plan(
        self, member: int, target: "Steps", sources: Sequence[tuple["Steps", Array]]
    ) -> dict[str, float]:
        """Each source comes with its rows' weights. Returns measurements by tag."""

    def errors(self, rows: "Batch") -> Array: ...

    def trust(self, weights: Array) -> None: ...


class Listener(Stateful, Protocol):
    """It learns from a mentor's answers, which it was given a view of."""

    def catch_up(self, step: int) -> dict[str, Array]:
        """It is called before the first step and after each. Returns measurements by tag."""


class Rows(Stateful, Protocol):
    def sample(self, rows: int) -> "Batch": ...

    def held(self, member: int) -> "Steps":
        """All that `sample` draws from, oldest first."""

    def held_out(self, steps: int) -> "Batch":
        """Rows that were not learned from, as long as nothing was in the last `steps` steps."""


class DensityRatio(Stateful, Protocol):
    """How much likelier a step's outcome is in the target than in a source."""

    def learn(self, target: Rows, source: Rows, before: int, now: int) -> None:
        """Catch up with the steps from `before` to `now`."""

    def __call__(self, rows: "Batch") -> "Tensor": ...


class Memory(Rows, Protocol):
    def add(self, transitions: "Transitions") -> None: ...


class BatchedTask(Protocol):
    """Many copies of `env`, whose state is `[numbers, copies]` and ends in the steps and return.

    A step's luck is `draws` numbers. With any, every episode has `length` steps.
    """

    env: Any
    backend: "Backend"
    length: float
    draws: int
    has_catastrophes: bool

    @property
    def is_exact(self) -> bool: ...

    def begin(self, seed: int) -> tuple[list[float], np.random.Generator]: ...

    def read(self, steps: int, total: float) -> list[float]:
        """The state that `env` is in."""

    def noise(self, rng: np.random.Generator, steps: int) -> Array: ...

    def observe(self, state: Any) -> Any: ...

    def step(self, state: Any, action: Any, noise: Any) -> tuple[Any, Any, Any, Any]:
        """The state reached, the reward, `terminated` and `truncated`."""

    def catastrophes(self, state: Any, reached: Any) -> Any: ...


class Evaluator(Protocol):
    def __call__(self) -> list[Metrics]:
        """Measure the policy as it stands: one entry for each member."""


class Job(Stateful, Protocol):
    """Work of any kind that the trainer can drive, log and checkpoint."""

    step: int

    def advance(self, limit: int) -> None:
        """Do a short stretch of work, ending at `limit` or before.

        The result must not depend on where the stretches end. A job whose steps are long may
        return with `step` as it was, and one that has nothing left to do may go to its last.
        """

    def take_metrics(self) -> list[Metrics]:
        """Each member's training measurements since the last call."""

    def evaluate(self) -> list[Metrics]:
        """Measure each member, if the schedule has evaluations."""
        raise NotImplementedError

    def facts(self, member: int) -> "State":
        """What the summary says of this kind of job."""
        return {}

    def model(self, member: int) -> "State":
        """What may be shipped. Its `step` is that of the weights in it."""
