"""Detects a file whose user ids are in another column than the configured one."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.table import FLAGS
from trl_unlearn.data.tables import Row

USUAL_COLUMN = "user_id"

PEOPLE = (
    "account|annotator|applicant|assessor|author|borrower|buyer|candidate|client|clinician|coder|"
    "contributor|cust|customer|demonstrator|doctor|driver|employee|evaluator|expert|grader|guest|"
    "individual|judge|labell?er|learner|member|mentor|nurse|operator|owner|participant|passenger|"
    "patient|person|physician|player|rater|respondent|reviewer|student|subject|subj|subscriber|"
    "teacher|turker|user|usr|visitor|volunteer|voter|worker"
)
ID_WORDS = "id|ids|uid|uuid|guid|identifier"
LABELS = f"{ID_WORDS}|name|number|num|nr|no|code|key|hash|ref|index|idx|email|login|pseudonym"
# Matched against a name without its separators, so `UserID` and `user-id` are alike.
NAMES_A_PERSON = re.compile(
    rf"(?:{ID_WORDS})?(?:crowd|human)?(?:{PEOPLE})|.*(?:{PEOPLE})(?:{LABELS})|{ID_WORDS}|"
    r"pid|eid|mrn|ssn|nhs(?:number|no)|e?mail(?:address)?|(?:tele)?phone(?:number|no)?|login|who|(?:full|last|sur)?name|"
    r".*(?:admission|case|device|encounter|family|household|session|stay|visit)id|"
    r"(?:annotated|created|judged|labell?ed|rated|reviewed|submitted)by"
)
# Any other `something_id` may be a person's, unless it ends in one of these.
THINGS = re.compile(
    r"(?:^|_)(?:[ab\d]|action|answer|article|batch|brand|campaign|category|chosen|city|class|"
    r"clinic|cluster|comparison|completion|conversation|country|dataset|doc|document|env|episode|"
    r"event|example|experiment|game|group|hospital|image|instance|item|label|level|location|"
    r"message|mission|model|movie|order|pair|policy|post|product|prompt|query|question|record|"
    r"region|rejected|response|row|run|sample|scene|segment|shop|site|source|split|state|step|"
    r"store|task|text|topic|trajectory|transaction|tree|trial|turn|type|vote|zone)$"
)


def seems_to_hold_ids(column: str, cell: Any = None) -> bool:
    """Guess from its name and a cell whether a column holds user ids. A yes/no column does not."""
    if isinstance(cell, bool) or str(cell).strip().casefold() in FLAGS:
        return False
    if NAMES_A_PERSON.fullmatch(re.sub(r"[\W_]", "", column)):
        return True
    of_something = re.fullmatch(r"(.+)[\W_](?:id|uid|uuid|guid)", column)
    return of_something is not None and not THINGS.search(of_something[1])


def require_no_hidden_ids(
    source: object, cells: Mapping[str, Any], key: str, besides: Collection[str | None] = ()
) -> None:
    """Refuse a file that lacks the user column, if one of its columns seems to hold user ids."""
    found = [
        name
        for name, cell in cells.items()
        if name not in besides and seems_to_hold_ids(name, cell)
    ]
    if found:
        raise UserError(
            f"{source} has no column {USUAL_COLUMN!r}, but {' or '.join(map(repr, found[:5])):.300}"
            f" seems to say whose each row is: set {key}={found[0]:.60} if so, or {key}=null if "
            "the file has no ids"
        )


def with_no_hidden_ids(
    source: object,
    rows: Iterable[Row],
    user_column: str | None,
    key: str | None,
    besides: Collection[str | None] = (),
) -> Iterator[Row]:
    """Yield the rows, refusing unconfigured id columns, which a JSON file may add in any row.

    `key` is the user column's config key. Nothing is checked if it or `user_column` is None.
    """
    seen: set[str] = set()
    for row in rows:
        if key and user_column is not None and user_column not in seen and row.cells.keys() - seen:
            seen.update(row.cells)
            if user_column not in (*seen, USUAL_COLUMN):
                raise no_such_column(source, user_column, key, row.cells)
            if user_column not in seen:
                require_no_hidden_ids(source, row.cells, key, besides)
        yield row


def no_such_column(source: object, column: str | None, key: str, has: Iterable[str]) -> UserError:
    """Return the error for a file that must have user ids, and lacks their column."""
    lack = "is given no column" if column is None else f"has no column {column!r}"
    return UserError(
        f"{source} {lack} to say whose each row is: set {key} to one of {', '.join(has):.300}"
    )
