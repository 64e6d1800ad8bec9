"""Faults in a file's ids that would split one person, or join several."""

import logging
import re
import unicodedata
from collections.abc import Collection, Iterable

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import require_one_spelling

logger = logging.getLogger(__name__)

ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d")


def check_ids(source: object, users: Collection[str]) -> None:
    require_one_spelling(source, users)
    for user in users:
        if (composed := unicodedata.normalize("NFC", user)) != user and composed in users:
            raise UserError(
                f"{source} has the id {composed!r} with its accents encoded in two ways, "
                f"{composed!a} and {user!a}: spell them alike"
            )
    if rounded := min(filter(ROUNDED.fullmatch, users), default=None):
        logger.warning(
            "%s has ids such as %s, which a spreadsheet has rounded, so several people may share "
            "one: export that column as text",
            source,
            rounded,
        )


def warn_of_near_miss(source: object, user_column: str, columns: Iterable[str]) -> None:
    """For a file without the user column. `UserId` was surely meant to be it."""
    for name in columns:
        if re.sub(r"[\W_]", "", name) == user_column.replace("_", ""):
            logger.warning(
                "%s has no column %r, so each row is a person; if %r says who, set "
                "data.user_column to it",
                source,
                user_column,
                name,
            )
