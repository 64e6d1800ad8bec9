"""An in-memory data set of pairwise preferences, each with its voter."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import UserFilter

# A chat message: its role, its content and, if it has any, its tool calls as a JSON list.
Message = tuple[str, ...]
Messages = tuple[Message, ...]


class Exchange(NamedTuple):
    """A prompt and its reply, both strings or both messages. A model reads `prompt + reply`."""

    prompt: str | Messages
    reply: str | Messages

    @property
    def reply_text(self) -> str:
        if isinstance(self.reply, str):
            return self.reply
        return "".join(text for message in self.reply for text in message[1:])


@dataclass(frozen=True)
class Preferences:
    """Votes, in which `chosen` and `rejected` index `items`: distinct exchanges, or feature rows.

    `noted` lists the voter of each tie, equal pair and empty reply in the file. If `is_named` is
    False, `users` holds row numbers instead of ids; None means that this was not recorded.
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
        """The voter of every row of the file, including the ties and equal pairs left out."""
        left_out = (*self.noted.get("ties", ()), *self.noted.get("equal_pairs", ()))
        return [*self.users, *filter(None, left_out)]

    def only(self, user_filter: UserFilter) -> "Preferences":
        """Keep the users who pass the filter, exactly as if the file had held no others."""
        rows = [row for row, user in enumerate(self.users) if user_filter(user)]
        met = np.column_stack([self.chosen[rows], self.rejected[rows]]).ravel().tolist()
        places = {item: at for at, item in enumerate(dict.fromkeys(met))}
        chosen, rejected = np.array([places[item] for item in met], np.int64).reshape(-1, 2).T
        kept, old = list(places), self.items
        items = [old[at] for at in kept] if isinstance(old, list) else old[kept]
        users = [self.users[row] for row in rows]
        # A note with an unknown owner could be a removed user's, so its whole list is dropped.
        noted = {
            name: list(filter(user_filter, owners))
            for name, owners in self.noted.items()
            if all(owners)
        }
        return Preferences(items, chosen, rejected, users, noted, self.is_named)
