"""A user's text in Markdown, where it stays text."""

import re

from trl_unlearn.core.text import printable


def code(text: str) -> str:
    """A span on one line, with a longer fence than any inside it. It is not for a table's cell."""
    shown = printable(text) or " "
    longest = max(map(len, re.findall("`+", shown)), default=0)
    fence, gap = "`" * (longest + 1), " " * bool(longest)
    return f"{fence}{gap}{shown}{gap}{fence}"
