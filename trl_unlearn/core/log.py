"""Logged steps, each with the person who took it."""

from dataclasses import dataclass

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import UserFilter

# The column that a log has once a batch was added: the round in which a row joins, or else 0.
JOINS = "joins"


@dataclass(frozen=True)
class Log:
    """`steps` has the columns of `Transitions`. Its `user` indexes `users`.

    Demonstrations have only `observation`, `action` and `user`.

    An episode's steps follow one another, and episodes are numbered in order from 0. A log without
    `users` is no one's. Unless it `is_named`, its `users` are the numbers of the file's episodes,
    and None says that this was not recorded.
    """

    users: list[str]
    steps: dict[str, Array]
    is_named: bool | None = True

    def __len__(self) -> int:
        return len(self.steps["user"])

    def followed_by(self, batch: "Log", joins: int) -> "Log":
        """A person who is in both keeps one place."""
        places = {user: at for at, user in enumerate(dict.fromkeys(self.users + batch.users))}
        first = {JOINS: np.zeros(len(self), np.int64)} | self.steps
        second = batch.steps | {
            "user": np.array([places[user] for user in batch.users], np.int64)[batch.steps["user"]],
            "episode": batch.steps["episode"] + self.steps["episode"][-1] + 1,
            JOINS: np.full(len(batch), joins),
        }
        steps = {name: np.concatenate([first[name], second[name]]) for name in first}
        return Log(list(places), steps, self.is_named)

    def only(self, user_filter: UserFilter) -> "Log":
        """Numbered afresh, as if the others' rows had not been in the file."""
        if not self.users:
            return self
        stays = np.array([user_filter(user) for user in self.users], bool)
        return self.take(stays[self.steps["user"]])

    def take(self, rows: Array) -> "Log":
        """Return the marked rows, with nothing left of the others or of a batch that they made."""
        steps = {name: column[rows] for name, column in self.steps.items()}
        users = [self.users[at] for at in np.unique(steps["user"]).tolist()]
        for name in steps.keys() & {"user", "episode"}:
            steps[name] = np.unique(steps[name], return_inverse=True)[1]
        if JOINS in steps and not steps[JOINS].any():
            del steps[JOINS]
        return Log(users, steps, self.is_named)
