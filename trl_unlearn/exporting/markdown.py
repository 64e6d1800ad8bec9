"""Escapes a user's text for Markdown."""

import re

from trl_unlearn.core.text import printable


def code(text: str) -> str:
    """Format text as an inline code span that it cannot break out of. Not for table cells."""
    shown = printable(text) or " "
    longest = max(map(len, re.findall("`+", shown)), default=0)
    fence, gap = "`" * (longest + 1), " " * bool(longest)
    return f"{fence}{gap}{shown}{gap}{fence}"


def escaped(text: str) -> str:
    """Escape text so that it renders with no markup and no link."""
    return re.sub(r"[\\`*_\[\]<>&|~$@:]|(?<=www)\.", r"\\\g<0>", printable(text), flags=re.I)
