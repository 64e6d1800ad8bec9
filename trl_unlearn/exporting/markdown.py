"""A user's text in Markdown, where it stays text."""

import re

from trl_unlearn.core.text import printable


def code(text: str) -> str:
    """A span on one line, with a longer fence than any inside it. It is not for a table's cell."""
    shown = printable(text) or " "
    longest = max(map(len, re.findall("`+", shown)), default=0)
    fence, gap = "`" * (longest + 1), " " * bool(longest)
    return f"{fence}{gap}{shown}{gap}{fence}"


def escaped(text: str) -> str:
    """Make a phrase that has a user's words in it plain text, with no markup and no link."""
    return re.sub(r"[\\`*_\[\]<>&|~$@:]|(?<=www)\.", r"\\\g<0>", printable(text), flags=re.I)
