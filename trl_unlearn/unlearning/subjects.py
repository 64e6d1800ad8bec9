"""Works out whom a request to forget is about, and refuses one that could hit the wrong person."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import Forgotten
from trl_unlearn.core.spellings import listed, other_spellings
from trl_unlearn.methods.base import UNREADABLE, ErasesRows, StoredRun, UserFile
from trl_unlearn.methods.lookup import has_ids, method_of
from trl_unlearn.store.opening import open_run
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.unlearning.filing import RequestDetails

MATCHED = (
    "The run has no ids, so the rows erased are those that matched the file in the request. Any "
    "other rows of the same people remain."
)


def resolve_request(
    run: StoredRun[Any], asked: frozenset[str], by_row: bool | None, exact_spelling: bool = False
) -> RequestDetails:
    """Check a request against every file of the run, and return what the receipt says of it.

    `by_row` is None if the people were found from a file of their rows. `exact_spelling` says that
    ids which differ only in spelling belong to other people. An id that is in no file passes.
    """
    method, seeds = method_of(run.config), run.seeds()
    held = list(method.users(seeds[0], asked))
    if by_row is not None and asked:
        _require_the_right_kind(run, held, asked, by_row)
    unreached = [_unreached(each) for each in held if not each.is_named and not each.records]
    if by_row is False:
        unreached += map(_unreached, _numbered(held))

    known = {user for each in held for user in each.records}.union(_roster(run.config))
    if others := [*other_spellings(asked, known - {UNREADABLE}), *known & {UNREADABLE}]:
        if not exact_spelling:
            raise _spelt_otherwise(run.folder, others)
        unreached.append(
            "Ids that differ from those in the request only in spelling were declared to be other "
            "people's, and their records remain."
        )
    records = sum(each.records[user] for each in held for user in asked)
    played = (method.visitors(seed, asked) for seed in seeds)
    records += max(sum(each[user] for user in asked) for each in played)
    meaning = None
    if _numbered(held) and by_row is not False:
        meaning = _meaning(held, asked) if by_row else MATCHED
    return RequestDetails(meaning=meaning, records=records, outside=unreached)


def _roster(config: RunConfig) -> list[str]:
    return list(filter(None, config.value_of("roster") or ()))


def _numbered(held: Sequence[UserFile]) -> list[UserFile]:
    """Return the files whose records the run knows by their number, for want of ids."""
    return [each for each in held if not each.is_named and each.records]


def _require_the_right_kind(
    run: StoredRun[Any], held: Sequence[UserFile], asked: frozenset[str], by_row: bool
) -> None:
    """Refuse an id that would be taken for a row's number, and the reverse."""
    folder, config, numbered = run.folder, run.config, _numbered(held)
    if by_row and not numbered:
        raise UserError(
            f"{folder.path} knows its people by id, and --by-row is for a run whose file had none: "
            "leave it out; nothing has changed"
        )
    if by_row or not numbered:
        return
    # Beside a file with ids, an id that cannot be taken for a number is safe.
    is_safe = not config.value_of("data.path") or any(each.is_named for each in held)
    for each in numbered:
        if is_safe and asked.isdisjoint(each.records):
            continue
        if each.is_named is None:
            raise UserError(
                f"{folder.path} did not record whether {each.key} had ids or had its {each.unit}s "
                "numbered, so this could erase someone else. Put the file back where it was if it "
                "had a column of ids, or give --by-row to erase what the run holds under that "
                "number; nothing has changed"
            )
        remedy = "train again with data.user_column set"
        if isinstance(method_of(config), ErasesRows):
            remedy = f"give their rows alone with --rows, or {remedy}"
        raise UserError(
            f"{folder.path} has no ids from {each.key}, so --user would name {each.unit}s by their "
            f"number, whoever they belong to. Give --by-row (by_row=True) if that is meant. To "
            f"forget a person, {remedy}; nothing has changed"
        )


def _spelt_otherwise(folder: RunFolder, others: list[str]) -> UserError:
    named = [listed(filter(None, others))] * any(others)
    hashed = ["an id that it keeps only as a hash (see the training file)"] * (UNREADABLE in others)
    return UserError(
        f"{folder.path} has {' and '.join(named + hashed)}, which the request spells another way "
        "and would pass over. Name each spelling in the run that is this person's, and give "
        "--exact-spelling if the rest are other people; nothing has changed"
    )


def _unreached(file: UserFile) -> str:
    has = "has no user ids" if file.is_named is False else "is not known to have user ids"
    return f"The file given as {file.key} {has}, so any rows of theirs in it remain."


def _meaning(held: Sequence[UserFile], asked: frozenset[str]) -> str:
    key, _, is_named, unit = _numbered(held)[0]
    counted = "by its `episode` column, or else counted from 0" if unit == "episode" else "from 0"
    if is_named is None:
        meaning = (
            f"The run did not record whether the file given as {key} had ids. If it had, the "
            f"people with the requested ids were erased. If not, the {unit}s with those numbers "
            f"({counted}) were, and any other {unit}s of the same people remain."
        )
    else:
        meaning = (
            f"The file given as {key} has no ids, so {unit}s were erased by their place in it "
            f"({counted}). The run cannot tell whose they were, and any other {unit}s of the same "
            "people remain."
        )
    for each in held:
        if each.is_named and not asked.isdisjoint(each.records):
            meaning += f" Whoever had such a number as their id in {each.key} was erased too."
    return meaning


def people_in(run: StoredRun[Any], users: frozenset[str]) -> set[str]:
    """Return those of `users` who have come to this seed's run, or are yet to."""
    method = method_of(run.config)
    counts = [*(each.records for each in method.users(run, users)), method.visitors(run, users)]
    return {user for each in counts for user in users.intersection(each)}


def carried_over(folder: RunFolder) -> Forgotten:
    """Return whom a run has forgotten, for a new run that is trained from its config."""
    forgotten = folder.read_forgotten()
    if not (forgotten.hashes and folder.summary.exists()):
        return forgotten
    is_named = has_ids(*open_run(folder.path))
    return replace(forgotten, are_rows=None if is_named is None else not is_named)


def holds_another_spelling(run: StoredRun[Any], forgotten: Forgotten) -> bool:
    """Return whether the run has an id that differs only in spelling from a `forgotten` one."""
    held = method_of(run.config).users(run.seeds()[0], frozenset())
    known = {user for each in held if each.is_named for user in each.records}
    others = (user for user in known.union(_roster(run.config)) if user not in forgotten)
    return any(map(forgotten.resembles, others))
