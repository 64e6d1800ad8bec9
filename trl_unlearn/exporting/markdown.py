"""A user's text in Markdown, where it stays text."""

import re


def code(text: str) -> str:
    """A span on one line, with a longer fence than any inside it. It is not for a table's cell."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text) or " "
    longest = max(map(len, re.findall("`+", shown)), default=0)
    fence, gap = "`" * (longest + 1), " " * bool(longest)
    return f"{fence}{gap}{shown}{gap}{fence}"
