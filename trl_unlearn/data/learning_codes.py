"""Learns each column's code from a table's rows: its scale, its categories or its classes."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.personal import CROWD
from trl_unlearn.core.table import (
    TARGET,
    Table,
    distinct,
    fold,
    is_text,
)
from trl_unlearn.data.encoding import MOST_EXPOSED, Code, Encoder, sides
from trl_unlearn.ops.outliers import keeps_its_zero, reaches
from trl_unlearn.ops.scaling import usual_range

MAX_CATEGORIES = 100
MAX_CLASSES = 100
MOST_GUESSED_CLASSES = 10
# By the scaling: a column is constant if its range is at most this share of its size.
LEAST_RANGE = {"plain": 1e-13, "robust": 1e-15}


def shows_a_regression(target_buckets: list[int]) -> bool:
    """Whether the counted targets are certain to be too many different numbers for classes."""
    return bool(np.count_nonzero(target_buckets) > MOST_GUESSED_CLASSES)


def learn_encoder(table: Table, sample: Table, task: str, scaling: str | None) -> Encoder:
    """Learn each column's code from rows with targets. Scales come from their `sample`.

    `scaling` is `robust`, which sets outliers aside, `plain`, which does not, or None.
    """
    encoder = _unmarked_encoder(table, sample, task, scaling)
    styles = {} if task == "preference" else table.column_styles()
    return replace(encoder, styles=styles).marked(encoder.holders(table))


def learn_columns(table: Table, scaling: str | None = "robust") -> Encoder:
    """Learn the code of each column of a table that has no target."""
    return learn_encoder(table, table, "none", scaling)


def _unmarked_encoder(table: Table, sample: Table, task: str, scaling: str | None) -> Encoder:
    if task == "preference":
        plain = {"kind": "number", "centre": 0.0, "factor": 1.0, "marks_missing": False}
        features = {
            name: _vote_code(name, table, sample, scaling) if scaling else plain
            for name in table.columns
        }
        return Encoder(features, {"kind": "vote", "is_text": False})
    columns = {
        name: _text_code(column) if is_text(column) else _number_code(name, table, sample, scaling)
        for name, column in table.columns.items()
    }
    if task == "none":
        return Encoder(columns, {"kind": "none"})
    if task == "classification" or (task == "auto" and looks_like_classes(table.target)):
        return Encoder(columns, class_code(table.target) | {"is_text": is_text(table.target)})
    if is_text(table.target):
        raise UserError(f"regression needs a target of numbers, not {table.target[0]!r:.40}")
    target = _number_code(TARGET, table, sample, scaling)
    if not target["factor"]:
        target |= {"centre": float(table.target[0]), "factor": 1.0}
        target |= _mark_if_few(table.users)
    return Encoder(columns, target | {"is_text": False})


def _number_code(name: str, table: Table, sample: Table, scaling: str | None) -> Code:
    """Learn a column's centre and factor, which is 0 for a constant. A gap reads as the centre."""
    column, sampled = (
        each.target[:, None] if name == TARGET else each.columns[name][each.index]
        for each in (table, sample)
    )
    code = {"kind": "number", "marks_missing": bool(np.isnan(column).any())}
    if scaling is None:
        return code | {"centre": 0.0, "factor": 1.0}
    filled, usual = column[~np.isnan(column)], None
    if scaling == "robust" and len(filled):
        usual = usual_range(filled)
        # A model of a minority of the targets would be no model of the table.
        if name == TARGET and 2 * _is_within(filled, usual).sum() <= len(filled):
            usual = filled.min(), filled.max()
    for cells, users in ((sampled, sample.users), (column, table.users)):
        values = cells[is_used := _is_within(cells, usual or (-math.inf, math.inf))]
        varies = len(values) and np.ptp(values) > LEAST_RANGE[scaling] * np.abs(values).max()
        if varies and (spread := float(values.std())) > 1e-150:
            centre = float(values.mean())
            code |= {"centre": centre, "factor": 1 / spread, "is_scaled": True}
            code |= _mark_if_few(itertools.compress(users, np.any(is_used, axis=1).flat))
            if usual is None:
                return code
            code["reach"] = list(reaches(*usual, centre, spread))
            owners = {table.users[at] for at in sides(code, column).nonzero()[0]}
            is_marked = name != TARGET and len(owners) > MOST_EXPOSED
            return code | ({"marks_outliers": True} if is_marked else {})
    return code | {"centre": 0.0, "factor": 0.0, "is_scaled": True}


def _is_within(cells: Array, bounds: tuple[float, float]) -> Array:
    is_within: Array = (bounds[0] <= cells) & (cells <= bounds[1])
    return is_within


def _vote_code(name: str, table: Table, sample: Table, scaling: str) -> Code:
    """Learn the code of a feature of votes, which may be on sums of the steps that it will score.

    So it is measured from 0 unless that is far away, and 0 is in reach unless it has outliers.
    """
    code = _number_code(name, table, sample, scaling)
    if "reach" in code and not sides(code, table.columns[name]).any():
        (below, above), centre = code["reach"], code["centre"] * code["factor"]
        code["reach"] = [below + max(centre, 0), above - min(centre, 0)]
    is_near = code["factor"] and keeps_its_zero(code["centre"], 1 / code["factor"])
    return code | ({"keeps_zero": True} if is_near else {})


def _mark_if_few(users: Iterable[str]) -> Code:
    """Mark a scale from few people as personal: the mean and spread of two values give both."""
    return {"is_personal": True} if len(set(users)) < CROWD else {}


def _tally(column: Array) -> dict[str, Counter[str]]:
    """Count how often each category has each of its spellings."""
    cells, which = distinct(column)
    tally: dict[str, Counter[str]] = {}
    for cell, count in zip(cells, np.bincount(which).tolist(), strict=True):
        spelling = cell if isinstance(cell, str) else fold(cell)
        tally.setdefault(fold(cell), Counter())[spelling] += count
    return tally


def _text_code(column: Array) -> Code:
    """Choose categories or free text. A text that comes once may be a name, so is not listed."""
    counts = {value: spellings.total() for value, spellings in _tally(column).items()}
    repeated = sorted(value for value, count in counts.items() if count > 1)
    filled = len(column) - counts.get("", 0)
    if len(repeated) > MAX_CATEGORIES or 2 * (len(counts) - len(repeated)) > filled:
        return {"kind": "words"}
    return {"kind": "category", "values": repeated}


def looks_like_classes(target: Array) -> bool:
    """Guess whether a target holds classes, and not amounts."""
    if is_text(target):
        return True
    values = np.unique(target)
    return len(values) == 2 or (len(values) <= MOST_GUESSED_CLASSES and not (values % 1).any())


def class_code(target: Array) -> Code:
    """List the classes in rising order, so that class 1 is `1`, `yes` or `true`."""
    tally = _tally(target)
    if len(tally) > MAX_CLASSES:
        raise UserError(
            f"the target has {len(tally):,} different values, and at most {MAX_CLASSES} classes "
            "are supported; for a number, set model.task=regression"
        )
    if len(tally) == 1 and not tally.keys() <= {"0", "1"}:
        raise UserError(
            f"every row with a target has the class {next(iter(tally))!r:.40}, and a model needs "
            "two; if a mark such as - or NA is a class, list the target in data.categories"
        )
    if len(tally) == 1:
        tally = {flag: Counter([flag]) for flag in "01"} | tally
    values = sorted(tally, key=str if is_text(target) else float)
    names = [min(tally[value].items(), key=lambda each: (-each[1], each[0]))[0] for value in values]
    return {"kind": "category", "values": values, "names": names}


def require_known_labels(source: object, labels: Array, known: Iterable[Any]) -> None:
    """Refuse held-out labels that are none of the `known` classes: each would count as a miss."""
    classes = {fold(each): each for each in known if each is not None}
    classes.pop("", None)
    if classes.keys() <= {"0", "1"}:  # Training lists both of these, even if no row has one.
        classes = {"0": "0", "1": "1"} | classes
    unknown = {key: each for key, each in _tally(labels).items() if key and key not in classes}
    if unknown:
        names = [next(iter(each)) for each in unknown.values()]
        own = (each if isinstance(each, str) else key for key, each in sorted(classes.items()))
        raise UserError(
            f"{source} has labels that training never saw, in "
            f"{sum(each.total() for each in unknown.values()):,} of its rows: "
            f"{', '.join(map(repr, names)):.200}. The classes are {', '.join(map(repr, own)):.200}"
            + ("" if is_text(labels) else "; for an amount, train with model.task=regression")
        )
