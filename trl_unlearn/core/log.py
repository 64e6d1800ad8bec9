"""An in-memory data set of logged transitions, each with its user."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from trl_unlearn.core.codecs import MAX_ACTIONS
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import UserFilter

# The column, present once a batch is added, of the training round in which each row joins.
JOINS = "joins"
# The round of the rows in a test file.
NEVER_JOINS = 2**40
# The column that marks an episode's first step. `episode` also changes at a gap within one.
IS_FIRST = "is_first"


@dataclass(frozen=True)
class Log:
    """Logged transitions. `steps` has the columns of `Transitions`, and its `user` indexes `users`.

    Episodes are contiguous, and numbered in order from 0. Demonstrations have only `observation`,
    `action` and `user`. If `users` is empty, the rows belong to no one. If `is_named` is False,
    `users` holds the file's episode numbers instead of ids; None means that this was not recorded.
    A user may have no rows, if all their rewards were lost, and can still ask to be forgotten.
    Each observation ends in an action mask of `mask_size` entries, which may be 0. A log of images
    that was read without an environment describes its own `observations`.
    """

    users: list[str]
    steps: dict[str, Array]
    is_named: bool | None = True
    mask_size: int = 0
    observations: dict[str, Any] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.steps["user"])

    def followed_by(self, batch: "Log", joins: int) -> "Log":
        """Append a batch that joins training in round `joins`. A user in both keeps one index."""
        places = {user: at for at, user in enumerate(dict.fromkeys(self.users + batch.users))}
        first = {JOINS: np.zeros(len(self), np.int64)} | self.steps
        second = batch.steps | {
            "user": np.array([places[user] for user in batch.users], np.int64)[batch.steps["user"]],
            "episode": batch.steps["episode"] + self.steps["episode"][-1] + 1,
            JOINS: np.full(len(batch), joins),
        }
        with_propensities(first, second)
        second["action"] = second["action"].reshape(len(batch), *first["action"].shape[1:])
        second["action"] = second["action"].astype(first["action"].dtype)
        steps = {name: np.concatenate([first[name], second[name]]) for name in first}
        return Log(
            list(places), steps, self.is_named, self.mask_size, observations=self.observations
        )

    def only(self, user_filter: UserFilter) -> Self:
        """Keep the users who pass the filter, renumbered as if the others had never been there."""
        if not self.users:
            return self
        stays = np.array([user_filter(user) for user in self.users], bool)
        return self._kept(stays[self.steps["user"]], np.flatnonzero(stays))

    def take(self, rows: Array) -> Self:
        """Keep the rows in a boolean mask, leaving no trace of the other rows or their users."""
        return self._kept(rows, np.unique(self.steps["user"][rows]))

    def part(self, rows: Array) -> Self:
        """Do as `take`, but leave the cells as the whole log reads them."""
        return Log._kept(self, rows, np.unique(self.steps["user"][rows]))

    def _kept(self, rows: Array, people: Array) -> Self:
        steps = {name: column[rows] for name, column in self.steps.items()}
        users = [self.users[at] for at in people.tolist()]
        steps["user"] = np.searchsorted(people, steps["user"])
        if "episode" in steps:
            steps["episode"] = np.unique(steps["episode"], return_inverse=True)[1]
        # One column of floats only seemed continuous, and perhaps no longer does.
        if (
            (taken := steps["action"]).ndim == 1
            and taken.dtype.kind == "f"
            and are_codes(taken).all()
        ):
            steps["action"] = taken.astype(np.int64)
        if "propensity" in steps and np.isnan(steps["propensity"]).all():
            del steps["propensity"]
        if JOINS in steps and not steps[JOINS].any():
            del steps[JOINS]
        return replace(self, users=users, steps=steps)


def with_propensities(*both: dict[str, Array]) -> None:
    """Give a gap for each row to any table that lacks the propensities which another has."""
    for steps in both if any("propensity" in each for each in both) else ():
        steps.setdefault("propensity", np.full(len(steps["user"]), np.nan))


def are_codes(actions: Array) -> Array:
    """Return whether each number could be the index of a discrete action."""
    return np.asarray((actions % 1 == 0) & (actions >= 0) & (actions < MAX_ACTIONS))


def are_equal(first: Array, second: Array) -> Array:
    """Return which rows of two arrays are equal. A gap equals a gap."""
    is_same = (first == second) | (np.isnan(first) & np.isnan(second))
    are_same: Array = is_same.all(tuple(range(1, first.ndim)))
    return are_same
