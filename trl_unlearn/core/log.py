"""Logged steps, each with the person who took it."""

from dataclasses import dataclass

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import Admits


@dataclass(frozen=True)
class Log:
    """`steps` has the columns of `Transitions`. Its `user` indexes `users`.

    Demonstrations have only `observation`, `action` and `user`.

    An episode's steps follow one another, and episodes are numbered in order from 0. A log without
    `users` is no one's.
    """

    users: list[str]
    steps: dict[str, Array]

    def __len__(self) -> int:
        return len(self.steps["user"])

    def only(self, admits: Admits) -> "Log":
        """Numbered afresh, as if the others' rows had not been in the file."""
        if not self.users:
            return self
        stays = np.array([admits(user) for user in self.users], bool)
        rows = stays[self.steps["user"]]
        steps = {name: column[rows] for name, column in self.steps.items()}
        for name in steps.keys() & {"user", "episode"}:
            steps[name] = np.unique(steps[name], return_inverse=True)[1]
        return Log([user for user, kept in zip(self.users, stays, strict=True) if kept], steps)
