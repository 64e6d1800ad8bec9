"""The protocols through which layers use each other without importing each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

    from trl_unlearn.core.records import Batch, Steps, Weighted
    from trl_unlearn.core.state import State

Array = NDArray[Any]

# Returns an encoded action, given an environment, what messages call it, and its raw observation.
# It may raise `MentorError`.
Mentor = Callable[[Any, str, Any], Any]
# What a policy with a gate gives in place of an action's index. `is_ask` knows every kind.
ASK = -1


@dataclass
class Metrics:
    """One member's values to log, by TensorBoard tag. Images are `[height, width, 3]` bytes.

    A series is a whole curve, from step 1, in which NaN is a gap. The summary drops any earlier
    value of a tag that is `withdrawn`. An evaluation's `returns`, by episode, are not logged.
    """

    scalars: dict[str, float] = field(default_factory=dict)
    images: dict[str, NDArray[np.uint8]] = field(default_factory=dict)
    series: dict[str, list[float]] = field(default_factory=dict)
    withdrawn: set[str] = field(default_factory=set)
    returns: list[float] = field(default_factory=list)

    def update(self, other: "Metrics") -> None:
        self.scalars |= other.scalars
        self.images |= other.images
        self.returns += other.returns
        self.series |= other.series
        self.withdrawn |= other.withdrawn


# Measures a policy as it stands, and returns each member's metrics.
Evaluator = Callable[[], list[Metrics]]


class Stateful(Protocol):
    """Saves and loads one member at a time, so that each member has a folder of its own."""

    def member_state(self, member: int) -> "State": ...

    def load_member_state(self, member: int, state: "State") -> None: ...


class Policy(Protocol):
    """Chooses actions, without exploring."""

    def act(self, observations: Array, step: int = 0) -> Array:
        """Map encoded observations `[members, n, size]` to encoded actions `[members, n, ...]`.

        `step` counts from the episode's start. Only a plan for a fixed horizon heeds it.
        """


@runtime_checkable
class DevicePolicy(Protocol):
    """What a policy has besides `act`, if it can act with nothing leaving its device."""

    def choose(self, rows: "Tensor") -> "Tensor": ...


@runtime_checkable
class ActionValues(Policy, Protocol):
    """A policy that chooses among discrete actions by their values. Subclass it to act greedily."""

    def q_values(self, observations: Array, step: int = 0) -> Array:
        """Return each action's value, `[members, n, actions]`."""

    def act(self, observations: Array, step: int = 0) -> Array:
        actions: Array = self.q_values(observations, step).argmax(-1)
        return actions


@runtime_checkable
class ActionLogits(ActionValues, Protocol):
    """A policy whose `q_values` are the logits of its chances. It acts on the likeliest."""

    def critic_values(self, observations: Array) -> Array:
        """Return what any critic expects each action to earn, `[members, n, actions]`."""


class Weights(Stateful, Protocol):
    """Something that learns, and whose weights go into the model file."""

    def weights(self, member: int) -> dict[str, "Tensor"]: ...


class Learner(Weights, Protocol):
    """Takes gradient steps on sampled rows. Its saved state has its weights under `weights`."""

    def update(
        self, target: "Batch", sources: Sequence["Weighted"], updates: int
    ) -> dict[str, "Tensor"]:
        """Take `updates` gradient steps, each on its share of the rows.

        Returns metrics by tag, each `[members, updates]`.
        """

    def sync_target_network(self) -> None: ...


class Planner(Weights, Protocol):
    """Learns from all its rows at once, one member at a time."""

    def plan(
        self, member: int, target: "Steps", sources: Sequence[tuple["Steps", Array]]
    ) -> dict[str, float]:
        """Fit the target's rows and each source's weighted rows, and return metrics by tag."""


@runtime_checkable
class ExpertMix(Protocol):
    """What `transfer.guard` needs of a learner or planner: experts that it can weigh."""

    def errors(self, rows: "Batch") -> Array:
        """Return each expert's prediction less the TD target, `[members, rows, experts]`."""

    def trust(self, weights: Array) -> None:
        """Mix the experts with these weights, `[members, experts]`."""


class Listener(Stateful, Protocol):
    """Learns from a mentor's answers, as they are added to the `Answers` that it was given."""

    def catch_up(self, step: int) -> dict[str, Array]:
        """Learn from new answers, before the first step and after each. Returns metrics by tag."""


class Rows(Stateful, Protocol):
    """Stored steps that a learner samples: a replay buffer or a log."""

    def sample(self, rows: int) -> "Batch": ...

    def held(self, member: int) -> "Steps":
        """Return all that `sample` draws from, oldest first."""

    def some_observations(self, member: int, most: int) -> Array:
        """Return up to `most` of those rows' observations: the same ones, given the same rows."""

    def rewards(self, member: int) -> Array:
        """Return all those rows' rewards."""

    def held_out(self, steps: int) -> "Batch":
        """Return rows not yet learned from, given that no update came in the last `steps` steps."""


class DensityRatio(Stateful, Protocol):
    """Estimates how much likelier a step's outcome is in the target than in a source."""

    def learn(self, target: Rows, source: Rows, before: int, now: int) -> None:
        """Catch up with the steps from `before` to `now`."""

    def __call__(self, rows: "Batch") -> "Tensor": ...


class Job(Stateful, Protocol):
    """Work of any kind that the trainer can drive, log and checkpoint."""

    step: int

    def advance(self, limit: int) -> None:
        """Do a short chunk of work, ending at `limit` or before.

        The result must not depend on where the chunks end. A job whose steps are long may
        return with `step` as it was, and one that has nothing left to do may go to its last.
        """

    def take_metrics(self) -> list[Metrics]:
        """Return each member's training metrics since the last call."""

    def evaluate(self) -> list[Metrics]:
        """Measure each member, if the schedule has evaluations."""
        return []

    def facts(self, member: int) -> "State":
        """Return what this kind of job adds to the summary."""
        return {}

    def model(self, member: int) -> "State":
        """Return the model file's contents. Its `step` is that of the weights in it."""


# The points of some curves, each a step and its values by TensorBoard tag.
Points = Sequence[tuple[int, dict[str, float]]]


class Phase(Protocol):
    """Long work before a job's step 0, which the trainer shows, logs and checkpoints.

    It counts its own `steps`, and `label` names its progress bar. A checkpoint is loaded only by a
    phase with the same `identity`. It is removed when the phase is done or, with `is_kept`, when
    the run is: it is then the only copy of the result.
    """

    label: str
    step: int
    steps: int
    identity: str
    is_kept: bool

    def advance(self, period: int) -> None:
        """Do a short chunk of work, which may leave `step` as it was.

        It must not pass a multiple of `period`, unless that is 0.
        """

    def points(self, member: int) -> Points:
        """Return all the points so far of one seed's curves."""

    def state(self) -> "State": ...

    def load_state(self, state: "State") -> None: ...

    def finish(self) -> None:
        """Store the result, if it has a file of its own."""
