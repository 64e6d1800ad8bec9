"""Votes between two responses, each with the person who gave it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from trl_unlearn.core.interfaces import Array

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
