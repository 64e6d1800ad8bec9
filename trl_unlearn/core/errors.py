"""The failures that reach a user as one line, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a config, an argument or a folder. The command line exits with 2."""


class NeedsConsentError(UserError):
    """The request can be met only at a cost, which `offer` states."""

    def __init__(self, offer: str) -> None:
        super().__init__(f"{offer}. Agree to that with --retrain, or retrain=True in Python")
        self.offer = offer


class RunError(RuntimeError):
    """Training cannot go on, and the last checkpoint is intact. The command line exits with 1."""


class MentorError(RunError):
    """No action came from the mentor. Nothing has changed since, so a checkpoint may be made."""


def suggestion(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """The end of a message about a misspelt `word`; empty if nothing known is like it."""
    matches = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=likeness)
    return f"; did you mean {matches[0]!r}?" if matches else ""
