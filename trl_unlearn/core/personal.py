"""Which parts of a model are people's rows, and how they are taken out of it and put back."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

from trl_unlearn.core.state import State

# The keys that lead to one value in a model.
Place = tuple[str, ...]

# What fewer people than this have in common may single one of them out.
CROWD = 5
# Categories that tell of no one: a blanked one, an empty cell, no and yes.
ANYONES = frozenset({None, "", "0", "1"})
# In a model whose rows were taken out, this entry describes them, and that text stands for each.
ROWS_APART, ELSEWHERE = "rows_apart", "private/model_rows.safetensors"
# A picture whose tag starts with this shows people's rows, and is logged under private/.
PRIVATE = "private/"

GATE = "the states in which the mentor or a demonstration chose an action, which its gate remembers"
SLABS = "where the mentor's answers lie along each direction of its cover"
TABLE = "the states that people were in, by which its table is keyed"
LANDMARKS = "some of the states that people were in, which are its kernel's landmarks"
POINTS = "inducing points that lie near single people's rows"
POSTERIOR = "a posterior off which a row can be read, where an input sets few people apart"


def personal_parts(model: State) -> dict[str, list[Place]]:
    """Find the values of a whole model that are people's rows, grouped by their description."""
    parts: dict[str, list[Place]] = {}
    for find in (_of_supervision, _of_planner, _of_frame):
        for description, place in find(model):
            parts.setdefault(description, []).append(place)
    return parts


def _of_supervision(model: State) -> Iterator[tuple[str, Place]]:
    if "gate" in model and len(model["gate"]["actions"]):
        # The metric comes from the same rows, and from two of them it is their difference.
        yield from ((GATE, ("gate", name)) for name in ("observations", "actions", "metric"))
        if "features.mean" in model.get("weights", ()):
            yield from ((GATE, ("weights", f"features.{name}")) for name in ("mean", "scale"))
    if model.get("method") == "hedge":
        yield SLABS, ("weights", "claims")


def _of_planner(model: State) -> Iterator[tuple[str, Place]]:
    """A basis goes with its coefficients, which say what was done in each state."""
    for stage, _expert, _rows, basis, *_ in model.get("stages", ()):
        description = {"cells": TABLE, "kernel": LANDMARKS}.get(model["bases"][basis]["kind"])
        for name in model["weights"] if description else ():
            if name.startswith(f"bases.{basis}.") or name == f"greedy.{stage}.detail":
                yield str(description), ("weights", name)


def _of_frame(model: State) -> Iterator[tuple[str, Place]]:
    if not (frame := model.get("frame")):
        return
    encoder = frame["encoder"]
    codes = {f"the column {name!r}": ("columns", name) for name in encoder["columns"]}
    for label, keys in (codes | {"the target": ("target",)}).items():
        if (code := _at(encoder, keys)).get("is_personal"):
            description = (
                f"the mean and spread of {label}, which may come from fewer than {CROWD} people"
                if code["kind"] == "number"
                else f"values of {label} that may be those of fewer than {CROWD} people"
            )
            for name in sorted(code.keys() & {"values", "names", "centre", "factor"}):
                yield description, ("frame", "encoder", *keys, name)
    if frame.get("has_personal_points"):
        yield POINTS, ("frame", "values", "points")
    if model.get("has_personal_posterior"):
        yield POSTERIOR, ("posterior",)


def split(model: State) -> tuple[State, State]:
    """Split a model into what may be shown and people's rows, which are empty for most."""
    if not (parts := personal_parts(model)):
        return model, {}
    # Sorted, since a model that was loaded has its tensors in another order.
    places = sorted({place for own in parts.values() for place in own})
    values = {".".join(place): _at(model, place) for place in places}
    for place in places:
        model = _with(model, place, ELSEWHERE)
    return model | {ROWS_APART: list(parts)}, {"places": places, "values": values}


def rejoin(model: State, rows: State) -> None:
    """Undo `split`, in place."""
    del model[ROWS_APART]
    for place in rows["places"]:
        _at(model, place[:-1])[place[-1]] = rows["values"][".".join(place)]


def _at(state: State, place: Place) -> Any:
    return functools.reduce(operator.getitem, place, state)


def _with(state: State, place: Place, value: Any) -> State:
    first, rest = place[0], place[1:]
    if rest:
        return state | {first: _with(state[first], rest, value)}
    return {key: state[key] for key in state if key != first} | {first: value}
