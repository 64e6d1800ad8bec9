"""The gap between a source and the target, and the moving of source steps by it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trl_unlearn.alignment.source_model import SourceModel
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.records import Steps
from trl_unlearn.core.state import State, as_arrays, as_tensors
from trl_unlearn.rollout.env_runner import Step


class Gap(NamedTuple):
    """Coefficients on a source's features, in units of its usual change or reward.

    `inputs` is `[features, entries]`, with zeros for an entry that is not moved. `reward` is on
    `reward_features`. If it `follows`, a reward is first made that of the moved state.
    """

    inputs: Array
    reward: Array
    follows: bool

    def equals(self, other: "Gap") -> bool:
        same = map(np.array_equal, (self.inputs, self.reward), (other.inputs, other.reward))
        return all(same) and self.follows == other.follows

    def state(self) -> State:
        return as_tensors({"inputs": self.inputs, "reward": self.reward}) | {
            "follows": self.follows
        }

    @classmethod
    def from_state(cls, state: State) -> "Gap":
        arrays = as_arrays({name: state[name] for name in ("inputs", "reward")})
        return cls(**arrays, follows=state["follows"])


def reward_features(source: SourceModel, features: Array, rewards: Array) -> Array:
    """Put the source's own reward first, so that one coefficient can scale or negate it.

    It is centred, so that an offset is the constant's alone.
    """
    return np.column_stack(
        [rewards - source.scales.mean_reward / source.scales.units[-1], features]
    )


@dataclass(frozen=True)
class Mover:
    """Turns a source's steps into what the target's would have been. `bounds` are an entry's."""

    source: SourceModel
    gap: Gap
    bounds: Array
    gamma: float

    @cached_property
    def moves_inputs(self) -> bool:
        return bool(self.gap.inputs.any())

    @property
    def makes_episodes(self) -> bool:
        """Whether each moved step begins where the last one ended, in a steered simulator."""
        return self.source.asks or not self.moves_inputs

    @cached_property
    def _in_units(self) -> Array:
        return np.asarray(self.gap.inputs * self.source.scales.units[:-1])

    def _reached(self, steps: Steps, features: Array) -> Array:
        reached, (low, high) = steps.next_observation.copy(), self.bounds
        own = reached[:, : len(low)]
        # Some tasks leave their own bounds, and a move must not pull them back.
        moved = np.maximum(own + features @ self._in_units, np.minimum(low, own))
        own[:] = np.minimum(moved, np.maximum(high, own))
        return reached

    def steer(self, step: Step) -> Array:
        """Return where a simulator should go on from, which is its own outcome unless it is set."""
        if not (self.moves_inputs and self.source.asks):
            return step.next_observation
        row, blank = step.observation[None], np.zeros(1)
        steps = Steps(row, np.array([step.action]), blank, blank, step.next_observation[None])
        return np.asarray(self._reached(steps, self.source.features(steps))[0])

    def __call__(self, steps: Steps) -> Steps:
        if not (self.moves_inputs or self.gap.reward.any()):
            return steps
        source, features, moved = self.source, self.source.features(steps), steps
        rewards = steps.reward.astype(float)
        if self.moves_inputs:
            moved = self._with_ending(steps, self._reached(steps, features))
            if self.gap.follows:
                rewards += source.rewards(moved) - source.rewards(steps)
        unit = source.scales.units[-1]
        rewards += unit * (reward_features(source, features, rewards / unit) @ self.gap.reward)
        return moved._replace(reward=rewards.astype(steps.reward.dtype))

    def _with_ending(self, steps: Steps, reached: Array) -> Steps:
        """Give each step the ending of its moved state, if its own ending could be told."""
        moved = steps._replace(next_observation=reached)
        if (expected := self.source.ends(steps.next_observation)) is None:
            return moved
        ended = steps.discount == 0
        ends = np.where(expected == ended, np.asarray(self.source.ends(reached)), ended)
        return moved._replace(discount=(self.gamma * ~ends).astype(steps.discount.dtype))
