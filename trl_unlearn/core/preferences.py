"""Votes between two responses, each with the person who gave it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import Admits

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

    `counts` says what was met in the file, such as ties. Without `is_named`, a user
    is a row's number.
    """

    items: list[Exchange] | Array
    chosen: Array
    rejected: Array
    users: list[str]
    counts: dict[str, int] = field(default_factory=dict)
    is_named: bool = True

    def __len__(self) -> int:
        return len(self.chosen)

    def only(self, admits: Admits) -> "Preferences":
        """With no item that only the others voted on, and without `counts`, which have theirs."""
        rows = [row for row, user in enumerate(self.users) if admits(user)]
        met = np.column_stack([self.chosen[rows], self.rejected[rows]]).ravel().tolist()
        places = {item: at for at, item in enumerate(dict.fromkeys(met))}
        chosen, rejected = np.array([places[item] for item in met], np.int64).reshape(-1, 2).T
        kept, old = list(places), self.items
        items = [old[at] for at in kept] if isinstance(old, list) else old[kept]
        users = [self.users[row] for row in rows]
        return Preferences(items, chosen, rejected, users, {}, self.is_named)
