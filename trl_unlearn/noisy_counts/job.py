"""The training job of noisy UCB-VI. Its metrics are computed from the stored episodes and sums.

Stored episodes are not played again, so after a deletion a pass from step 0 cheaply writes the
curves of a run without that person.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.core.spaces import layout
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.noisy_counts.codes import TablePolicy
from trl_unlearn.noisy_counts.ucb import NoisyUcb

# Random play may miss the largest reward. Up to this many times its bound, one is only clipped.
MOST_EXCESS = 4


class Member(NamedTuple):
    """One seed's learner and evaluator. `encoder` has its encoder's live weights, if it has one."""

    learner: NoisyUcb
    encoder: State
    evaluate: Callable[[TablePolicy], Metrics]


class NoisyJob:
    """Trains a `NoisyUcb` for each seed. `optimal` is the best expected return, if it is known.

    With `checks_bound`, a reward far beyond the bound stops the run, as the user did not choose it.
    """

    def __init__(
        self,
        members: Sequence[Member],
        horizon: int,
        optimal: float | None,
        description: State,
        facts: State,
        checks_bound: bool,
    ) -> None:
        self.step = 0
        self.members = members
        self._horizon, self._optimal = horizon, optimal
        self._description, self._facts = description, facts
        self._logged, self._checks_bound = 0, checks_bound

    @property
    def _episodes(self) -> int:
        return self.step // self._horizon

    def advance(self, limit: int) -> None:
        wanted = limit // self._horizon
        learners = [member.learner for member in self.members]
        if all(learner.played == self._episodes < wanted for learner in learners):
            for learner in learners:
                learner.play_some(wanted)
                if self._checks_bound:
                    _require_bounded(learner, self._episodes)
        played = learners[0].played
        self.step = limit if played >= wanted else played * self._horizon

    def take_metrics(self) -> list[Metrics]:
        metrics = [self._metrics(member.learner) for member in self.members]
        self._logged = self._episodes
        return metrics

    def _metrics(self, learner: NoisyUcb) -> Metrics:
        scalars, recent = {}, learner.episodes.between(self._logged, self._episodes)
        if count := np.count_nonzero(recent.lengths):
            scalars["train/return"] = float(recent.rewards.sum(dtype=float) / count)
            scalars["train/episode_length"] = float(recent.lengths.sum() / count)
        places = np.flatnonzero(learner.episodes.lengths[: self._episodes])
        if self._optimal is not None and len(places):
            gaps = self._optimal - np.array(learner.values)[places // learner.settings.leaf]
            scalars["train/regret"] = float(gaps.sum())
            if self._optimal > 0:
                scalars["train/regret_share"] = float(gaps.mean() / self._optimal)
        return Metrics(scalars)

    def _greedy(self, member: Member) -> TablePolicy:
        return member.learner.policy(self._episodes, optimistic=False)

    def evaluate(self) -> list[Metrics]:
        return [member.evaluate(self._greedy(member)) for member in self.members]

    def facts(self, member: int) -> State:
        return self._facts

    def model(self, member: int) -> State:
        own = self.members[member]
        q = torch.from_numpy(self._greedy(own).q)
        return self._description | {"step": self.step, "q": q, "encoder": own.encoder}

    def member_state(self, member: int) -> State:
        own = self.members[member]
        return own.learner.state() | {
            "encoder": own.encoder,
            "spaces": self._description["spaces"],
            "logged": self._logged,
        }

    def load_member_state(self, member: int, state: State) -> None:
        if layout(state["spaces"]) != layout(self._description["spaces"]):
            raise UserError("the environment's spaces are not those that the run began with")
        copy_into(self.members[member].encoder, state["encoder"])
        self.members[member].learner.load_state(state)
        self._logged = state["logged"]


def _require_bounded(learner: NoisyUcb, first: int) -> None:
    largest = np.abs(learner.episodes.rewards[first : learner.played]).max()
    if largest > MOST_EXCESS * learner.reward_bound:
        raise RunError(
            f"env paid a reward of size {largest:g}, but the noise was sized in advance for "
            f"{learner.reward_bound:g}: train again with planner.reward_bound set to the largest"
        )
