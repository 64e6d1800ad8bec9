"""Votes between two responses, each with the person who gave it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import UserFilter

# Chat messages, each a role and its content.
Messages = tuple[tuple[str, str], ...]


class Exchange(NamedTuple):
    """What a model reads is `prompt + reply`. Both are strings, or both are messages."""

    prompt: str | Messages
    reply: str | Messages

    @property
    def reply_text(self) -> str:
        if isinstance(self.reply, str):
            return self.reply
        return "".join(content for _, content in self.reply)


@dataclass(frozen=True)
class Preferences:
    """`chosen` and `rejected` index `items`: distinct exchanges, or the rows of an array.

    `noted` lists whose each tie, equal pair and empty reply in the file was. Unless the file
    `is_named`, a user is a row's number, and None says that this was not recorded.
    """

    items: list[Exchange] | Array
    chosen: Array
    rejected: Array
    users: list[str]
    noted: dict[str, list[str]] = field(default_factory=dict)
    is_named: bool | None = True

    def __len__(self) -> int:
        return len(self.chosen)

    @property
    def counts(self) -> dict[str, int]:
        return {name: len(users) for name, users in self.noted.items()}

    @property
    def owners(self) -> list[str]:
        """Whose each row of the file was, with the ties and equal pairs that were left out."""
        left_out = (*self.noted.get("ties", ()), *self.noted.get("equal_pairs", ()))
        return [*self.users, *filter(None, left_out)]

    def only(self, user_filter: UserFilter) -> "Preferences":
        """Return what a file without the other people would give."""
        rows = [row for row, user in enumerate(self.users) if user_filter(user)]
        met = np.column_stack([self.chosen[rows], self.rejected[rows]]).ravel().tolist()
        places = {item: at for at, item in enumerate(dict.fromkeys(met))}
        chosen, rejected = np.array([places[item] for item in met], np.int64).reshape(-1, 2).T
        kept, old = list(places), self.items
        items = [old[at] for at in kept] if isinstance(old, list) else old[kept]
        users = [self.users[row] for row in rows]
        # A note without an owner could be theirs, so that count goes.
        noted = {
            name: list(filter(user_filter, owners))
            for name, owners in self.noted.items()
            if all(owners)
        }
        return Preferences(items, chosen, rejected, users, noted, self.is_named)
