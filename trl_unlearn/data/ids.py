"""Checks for user ids that would split one person in two, or merge several people."""

import logging
import re
import unicodedata
from collections.abc import Collection, Mapping

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import Exclusions, UserFilter, require_one_spelling
from trl_unlearn.core.spellings import likeness, listed, other_spellings

logger = logging.getLogger(__name__)

ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d")
PADDED = re.compile(r"0+([1-9][0-9]*)")


def check_ids(source: object, users: Collection[str]) -> None:
    """Refuse two ids that are surely the same person's, and warn of two that may be."""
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
    if alike := _two_alike(users):
        logger.warning(
            "%s has ids that differ only in spelling, such as %s: `forget` will ask whether "
            "they are one person",
            source,
            listed(alike),
        )


def _two_alike(users: Collection[str]) -> list[str]:
    firsts: dict[str, str] = {}
    for user in users:
        if (first := firsts.setdefault(likeness(user), user)) != user:
            return [first, user]
    return []


def require_none_alike(source: object, users: Collection[str]) -> None:
    """Refuse ids that may be one person or two: a wrong guess would double the DP sensitivity."""
    if alike := _two_alike(users):
        raise UserError(
            f"{source} has ids that differ only in spelling, such as {listed(alike)}, and privacy "
            "for each user needs to know who is who: spell each person's id one way, and set "
            "data.exact_spelling=true if any that still look alike are different people"
        )


def settle_ids(files: Mapping[str, Collection[str]]) -> None:
    """Check that the ids of a run's files, keyed by file name, are spelt consistently."""
    named = {name: set(users) for name, users in files.items() if users}
    if len(named) < 2:
        return
    check_ids(" with ".join(named), set().union(*named.values()))
    padded = {name: sorted(filter(PADDED.fullmatch, users)) for name, users in named.items()}
    for bare in (name for name in named if not padded[name]):
        for name, users in padded.items():
            for user in users:
                if (short := user.lstrip("0")) in named[bare] and short not in named[name]:
                    raise UserError(
                        f"{name} has the id {user!r}, and {bare} has {short!r} and no leading "
                        "zeros: spell them alike if they are one person, and rename one if not"
                    )


def check_files(
    people: Mapping[str, Collection[str]],
    user_filter: UserFilter,
    is_named: bool,
    user_column: str | None,
) -> None:
    """Check the ids of a new run's files, by name, against each other and the excluded ones.

    The training file comes first, and `is_named` says whether it has ids.
    """
    met = set().union(*people.values())
    check_exclusions(next(iter(people)), met, user_filter, is_named, user_column)
    settle_ids(people)
    for path, users in people.items():
        require_none_passed_over(path, users, user_filter)


def check_exclusions(
    source: object,
    met: Collection[str],
    user_filter: UserFilter,
    is_named: bool,
    user_column: str | None,
) -> None:
    """Check that a new run's exclusions can apply to its data, whose users are `met`."""
    if not isinstance(user_filter, Exclusions):
        return
    if user_filter.excluded and not is_named and user_column is not None:
        raise UserError(
            f"{source} has no ids, so exclude_users would leave out rows by their number, whoever "
            "they belong to: set data.user_column to the column of ids, or to null if numbers "
            "are meant"
        )
    # Nothing is kept that could show a numbered row to be the one that was forgotten.
    if (are_rows := user_filter.forgotten.are_rows) in (True, is_named):
        why = "rows by number" if are_rows else f"people by id, and {source} has none"
        raise UserError(
            f"the config's run forgot {why}, so the wrong rows could be left out: take the "
            "forgotten rows out of the file, and train from a copy of the config outside that run"
        )
    if absent := user_filter.excluded.difference(met):
        logger.warning("%s has no %.200s of exclude_users", source, sorted(absent))


def require_ids_in_both_or_neither(train: object, test: object, named: tuple[bool, bool]) -> None:
    """Refuse a training and a held-out file if only one has ids: a deletion would miss rows."""
    if named[0] != named[1]:
        has, lacks = (train, test) if named[0] else (test, train)
        remedy = "leave out data.test_path and give it to `eval --data`"
        raise UserError(
            f"{has} has ids and {lacks} has none, so a deletion would miss a person's rows in it: "
            f"give it the same column, or {remedy if named[0] else 'set data.user_column=null'}"
        )


def require_none_passed_over(
    source: object, users: Collection[str], user_filter: UserFilter
) -> None:
    """Refuse another spelling of an excluded or forgotten id, which would pass the filter."""
    if not isinstance(user_filter, Exclusions) or not (
        user_filter.excluded or user_filter.forgotten.hashes
    ):
        return
    staying = set(filter(user_filter, users))
    if found := other_spellings(user_filter.excluded, staying):
        raise UserError(
            f"{source} has {listed(found)}, spelt almost like an id in exclude_users: exclude "
            "that too if it is the same person, and rename it if not"
        )
    if found := list(filter(user_filter.forgotten.resembles, staying)):
        raise UserError(
            f"{source} has {listed(found)}, spelt almost like the id of someone who was "
            "forgotten: take that id out if it is the same person, and rename it if not"
        )
