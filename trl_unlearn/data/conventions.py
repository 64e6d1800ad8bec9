"""Decides what an ambiguous cell means: 1.234 a fraction or not, 01/02 January or February."""

import json
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from trl_unlearn.core.table import WHOLE
from trl_unlearn.core.table_source import TableFormat
from trl_unlearn.data.headers import column_name

POINT, COMMA, DAY_FIRST, MONTH_FIRST = "decimal point", "decimal comma", "day first", "month first"
OPPOSITE = {POINT: COMMA, COMMA: POINT, DAY_FIRST: MONTH_FIRST, MONTH_FIRST: DAY_FIRST}
SETTINGS = {
    POINT: "decimal=point",
    COMMA: "decimal=comma",
    DAY_FIRST: "day_first=true",
    MONTH_FIRST: "day_first=false",
}
STATED = {"point": POINT, "comma": COMMA, True: DAY_FIRST, False: MONTH_FIRST}


class Form(NamedTuple):
    """How a cell is written, and the `convention` by which it was read, if it needed one.

    A cell that `is_ambiguous` has another value by the opposite convention. `whole`, `fraction` and
    `grouped` are numbers written as text. `unread` looks like a number or a date, but is neither.
    """

    kind: Literal[
        "gap", "zero", "typed", "whole", "fraction", "grouped", "date", "flag", "unread", "word"
    ]
    convention: str = ""
    is_ambiguous: bool = False
    unit: str = ""


class FileEvidence(NamedTuple):
    """The conventions that a config has `stated` for a column, and that its file's cells `shown`.

    `changed` has those in which a later file differs from the training file.
    """

    stated: set[str]
    shown: set[str]
    changed: set[str]
    separator: str
    section: str

    def setting(self, convention: str, column: str) -> str:
        """Return the override that states a convention: for one column, if others differ."""
        key, value = SETTINGS[convention].split("=")
        if OPPOSITE[convention] in self.shown:
            return f"'{self.section}.{key}={{{json.dumps(column, ensure_ascii=False)}: {value}}}'"
        return f"{self.section}.{key}={value}"


def shown_by(forms: Collection[Form]) -> set[str]:
    """Return the conventions that some cell leaves no doubt of."""
    return {form.convention for form in forms if form.convention and not form.is_ambiguous}


def file_evidence(
    columns: Mapping[str, Collection[Form]],
    trained: Mapping[str, Collection[str]] | None,
    keys: TableFormat,
    separator: str,
) -> dict[str, FileEvidence]:
    """Gather the evidence for each column. `trained` has their styles, if this is a later file."""
    stated = {name: stated_for(keys, name) for name in columns}
    shown, changed = set[str](), set[str]()
    for name, forms in columns.items():
        shown |= (own := shown_by(forms))
        for each in own:
            if trained is not None and _expected(each, trained[name], stated[name]) == {
                OPPOSITE[each]
            }:
                changed |= _pair(each)
    return {
        name: FileEvidence(stated[name], shown, changed, separator, keys.section)
        for name in columns
    }


def stated_for(keys: TableFormat, column: str) -> set[str]:
    """Return the conventions that a config states for a column."""
    values = (
        {column_name(name): value for name, value in each.items()}.get(column)
        if isinstance(each, Mapping)
        else each
        for each in (keys.decimal, keys.day_first)
    )
    return {STATED[each] for each in values if each is not None}


def overruled(trained: Collection[str], stated: set[str]) -> set[str]:
    """Return a column's styles for a source, whose own keys outrank how the log was written."""
    return {each for each in trained if OPPOSITE.get(each) not in stated} | stated


def _pair(convention: str) -> set[str]:
    return {convention, OPPOSITE[convention]}


def _expected(convention: str, trained: Collection[str], stated: set[str]) -> set[str]:
    """Return which of a convention and its opposite a later file's column is expected to follow."""
    pair = _pair(convention)
    plain = set() if WHOLE in trained else {POINT}  # A plain fraction leaves no style.
    return pair.intersection(trained) or pair & (stated | plain)


def settle(
    forms: Collection[Form], trained: Collection[str] | None, file: FileEvidence, is_padded: bool
) -> str | None:
    """Return the convention for a column's ambiguous cells, or None if nothing settles it.

    The column's own cells come first, then its styles in training, then the config. Other columns
    can only confirm a fraction. `is_padded` says that an ambiguous number ends in 0.
    """
    assumed = {form.convention for form in forms if form.is_ambiguous}
    pair, kinds = _pair(min(assumed)), {form.kind for form in forms}
    own, stated, has_whole = shown_by(forms) & pair, file.stated & pair, kinds & {"whole", "typed"}
    if len(own) == 1 and (trained is not None or stated <= own):
        # One 3,5 among 1.250 and 2.375 is more likely a slip than a sign of thousands.
        is_slip = own == {COMMA} and POINT in assumed and not has_whole and "grouped" not in kinds
        return None if is_slip and not stated and COMMA not in (trained or ()) else own.pop()
    if trained is None and stated:
        return None if len(own) == 1 else stated.pop()
    if trained is not None and not own and not pair & file.changed:
        expected = _expected(min(assumed), trained, stated)
        if len(expected) == 1 and (expected == assumed or expected <= {*trained, *stated}):
            return expected.pop()
    # Whoever writes 950 without decimals would not write 12.000 for 12.
    if own or WHOLE in (trained or ()) or (has_whole and is_padded):
        return None
    if assumed == {POINT}:
        # Spreadsheets write semicolons where the decimal mark is a comma.
        is_ordinary = not has_whole and COMMA not in file.shown and file.separator != ";"
        return POINT if is_ordinary or POINT in file.shown else None
    return COMMA if assumed == {COMMA} == file.shown & pair else None
