"""Separates the parts of a model that hold people's raw rows, and puts them back."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

from trl_unlearn.core.state import State

# The keys that lead to one value in a model.
Place = tuple[str, ...]
# A part of a model that holds people's rows: its description for a model card, and its keys.
PersonalPart = tuple[str, Place]

# A value that fewer people than this share may identify one of them.
CROWD = 5
# Categories that identify no one: a blanked one, an empty cell, no and yes.
ANYONES = frozenset({None, "", "0", "1"})
# A split model lists its removed parts under ROWS_APART, and has ELSEWHERE in place of each.
ROWS_APART, ELSEWHERE = "rows_apart", "private/model_rows.safetensors"
# A picture whose tag starts with this shows people's rows, and is logged under private/.
PRIVATE = "private/"


def split(model: State, parts: Iterable[PersonalPart]) -> tuple[State, State]:
    """Split a model into its public part and its personal `parts`, which most models lack."""
    if not (parts := list(parts)):
        return model, {}
    # Sorted, since a model that was loaded has its tensors in another order.
    places = sorted({place for _, place in parts})
    values = {".".join(place): value_at(model, place) for place in places}
    for place in places:
        model = _with(model, place, ELSEWHERE)
    return model | {ROWS_APART: list(dict(parts))}, {"places": places, "values": values}


def rejoin(model: State, rows: State) -> None:
    """Undo `split`, in place."""
    del model[ROWS_APART]
    for place in rows["places"]:
        value_at(model, place[:-1])[place[-1]] = rows["values"][".".join(place)]


def value_at(state: State, place: Place) -> Any:
    return functools.reduce(operator.getitem, place, state)


def _with(state: State, place: Place, value: Any) -> State:
    first, rest = place[0], place[1:]
    if rest:
        return state | {first: _with(state[first], rest, value)}
    return {key: state[key] for key in state if key != first} | {first: value}
