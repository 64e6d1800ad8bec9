"""Finds ids that differ only in how they are written, and prints them so they can be typed."""

import re
import shlex
import unicodedata
from collections.abc import Iterable

# Invisible, but not classed as control or format characters: fillers and variation selectors.
BLANKS = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\ufe00-\ufe0f\U000e0100-\U000e01ef]"
)
WHOLE_FLOAT = re.compile(r"(-?\d+)[.,]0+")


def likeness(user: str) -> str:
    """Normalise an id, so that all its spellings compare equal.

    Letter case, extra spaces, invisible characters, Unicode forms and a trailing `.0` are removed.
    Leading zeros stay, since `007` and `7` are two ids.
    """
    if not (user.isascii() and user.isprintable()):
        seen = (c for c in user if c.isspace() or unicodedata.category(c) not in ("Cc", "Cf"))
        folded = BLANKS.sub("", unicodedata.normalize("NFKD", "".join(seen))).casefold()
        user = unicodedata.normalize("NFKC", folded)
    user = " ".join(user.casefold().split())
    return whole[1] if (whole := WHOLE_FLOAT.fullmatch(user)) else user


def other_spellings(named: Iterable[str], among: Iterable[str]) -> list[str]:
    """Return the ids in `among` that are not in `named`, but normalise to one that is."""
    exact = set(named)
    alike = set(map(likeness, exact))
    return sorted({user for user in among if user not in exact and likeness(user) in alike})


def letter_cases(text: str) -> set[str]:
    return {text, text.lower(), text.upper(), text.capitalize(), text.title()}


def usual_spellings(user: str) -> set[str]:
    """Return the likeliest spellings of an id, to try where only hashes of ids are kept."""
    plain = likeness(user)
    cased = {user, *letter_cases(plain)}
    forms = {unicodedata.normalize(form, each) for each in cased for form in ("NFC", "NFD")}
    return forms | ({f"{plain}.0", f"{plain},0"} if plain.isdecimal() else set())


def as_typed(user: str) -> str:
    """Quote an id for a shell, with an escape for each character that is not plain ASCII."""
    if user.isascii() and user.isprintable():
        return quoted if (quoted := shlex.quote(user)) != user else f"'{user}'"

    def escaped(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return "$'" + re.sub(r"[^ -~]|['\\]", escaped, user) + "'"


def listed(users: Iterable[str], most: int = 10) -> str:
    """Format up to `most` ids for a message, and count the rest."""
    ordered = sorted(users)
    more = f" and {len(ordered) - most:,} more" * (len(ordered) > most)
    return ", ".join(map(as_typed, ordered[:most])) + more
