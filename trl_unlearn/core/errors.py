"""The errors that the command line reports in one line, without a traceback."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral


class UserError(ValueError):
    """A mistake in a config, an argument or a folder. The command line exits with 2."""


class NeedsConsentError(UserError):
    """The request needs retraining, which the user has not allowed. `offer` states the cost."""

    def __init__(self, offer: str) -> None:
        super().__init__(f"{offer}. Agree to that with --retrain, or retrain=True in Python")
        self.offer = offer


class RunError(RuntimeError):
    """Training cannot go on, and the last checkpoint is intact. The command line exits with 1."""


class MentorError(RunError):
    """The mentor gave no action. No state has changed yet, so a checkpoint can still be saved."""


def whole_number(name: str, value: object, least: int, most: float = math.inf) -> int:
    """Return the argument `name` as an int, or raise ValueError if it is not one within bounds."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        bounds = f", {least} or more" if most == math.inf else f" from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number{bounds}, not {value!r}")
    return int(value)


def suggestion(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """Return "; did you mean ...?" for a misspelt `word`, or "" if nothing `known` is close."""
    matches = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=likeness)
    return f"; did you mean {matches[0]!r}?" if matches else ""
