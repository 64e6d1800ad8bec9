"""A log's steps as whole episodes, with how each one ended."""

from functools import cached_property

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import IS_FIRST, Log
from trl_unlearn.core.people import deal

# If this share of the episodes, and this many, have the greatest length, that is a time limit.
SHARE_AT_A_LIMIT, LEAST_AT_A_LIMIT = 0.05, 3
OVERRUN = 2


class Episodes:
    """Each row's `episode`, `time` and `person`, and each episode's `first` and `last` row.

    An episode `is_cut` if it would have gone on. A decision is made at each row's observation,
    and then at the last next observation of each episode that is cut.
    """

    def __init__(self, log: Log) -> None:
        self.steps, self.person = log.steps, log.steps["user"]
        self.reward = log.steps["reward"].astype(float)
        self.first = np.flatnonzero(log.steps[IS_FIRST])
        self.last = np.append(self.first[1:], len(log)) - 1
        self.lengths = self.last - self.first + 1
        self.episode = np.repeat(np.arange(len(self.first)), self.lengths)
        self.time = np.arange(len(log)) - self.first[self.episode]
        self.longest, self.people = int(self.lengths.max()), len(np.unique(self.person))
        self.returns = np.add.reduceat(self.reward, self.first)
        self.is_cut = ~log.steps["terminated"][self.last]
        # Many logs mark a time limit as they do any other end.
        is_longest = self.lengths == self.longest
        is_limit = is_longest.sum() >= max(LEAST_AT_A_LIMIT, SHARE_AT_A_LIMIT * len(self.first))
        if is_limit and not self.is_cut[is_longest].any():
            self.is_cut |= is_longest
        # What is fitted to one half of the people is used for the other.
        self.half = np.array([deal(0, "half", user, 2) for user in log.users])[self.person]

    def __len__(self) -> int:
        return len(self.person)

    @cached_property
    def decided_after(self) -> Array:
        """The row of each decision, or the last one before it."""
        return np.concatenate([np.arange(len(self)), self.last[self.is_cut]])

    @cached_property
    def decided_at(self) -> Array:
        """The step of each decision."""
        return np.concatenate([self.time, self.lengths[self.is_cut]])

    @cached_property
    def observations(self) -> Array:
        """Each decision's observation."""
        ends = self.steps["next_observation"][self.last[self.is_cut]]
        return np.concatenate([self.steps["observation"], ends])

    @cached_property
    def next_decision(self) -> Array:
        """The decision that follows each row. After an episode's true end, it is -1."""
        following = np.arange(1, len(self) + 1)
        following[self.last] = np.where(self.is_cut, len(self) + self.is_cut.cumsum() - 1, -1)
        return following

    @cached_property
    def horizon(self) -> Array:
        """The chance that an episode which has not ended is not cut either, after each step.

        It is Kaplan and Meier's hazard, which a time limit makes 1 until then, and 0 there.
        Without a limit, it goes on for `OVERRUN` times the longest episode.
        """
        cut, all_ends = (
            np.bincount(own, minlength=self.longest + 1)[1:]
            for own in (self.lengths[self.is_cut], self.lengths)
        )
        longer = len(self.first) - all_ends.cumsum()
        goes_on = 1 - cut / np.maximum(longer + cut, 1)
        return np.append(goes_on, np.ones((OVERRUN - 1) * self.longest * goes_on.all()))

    def by_person(self, values: Array) -> Array:
        """Sum a value of each episode."""
        return np.bincount(self.person[self.first], values, self.person.max() + 1)
