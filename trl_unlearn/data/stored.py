"""Saves and loads a run's own copy of its data, so that it needs no file outside its folder."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trl_unlearn.core.format_1 import ids as format_1
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import Log
from trl_unlearn.core.preferences import Exchange, Preferences
from trl_unlearn.core.state import State, load_state, save_state
from trl_unlearn.core.table import Table, distinct, is_text
from trl_unlearn.data.named_log import NamedLog

NAMED_LOG_FIELDS = "features", "literal", "actions", "last_row", "conventions"


def save_preferences(path: Path, preferences: Preferences) -> None:
    items = preferences.items
    state = {
        "chosen": torch.tensor(preferences.chosen),
        "rejected": torch.tensor(preferences.rejected),
        "users": _as_bytes(preferences.users),
        "noted": _as_bytes(preferences.noted),
        "is_named": preferences.is_named,
    }
    if isinstance(items, list):
        state["texts"] = _as_bytes(items)
    else:
        state["features"] = torch.from_numpy(items)
    save_state(path, state)


def load_preferences(path: Path) -> Preferences:
    state = load_state(path)
    items = (
        [Exchange(*map(_content, parts)) for parts in _from_bytes(state["texts"])]
        if "texts" in state
        else state["features"].numpy()
    )
    pairs = state["chosen"].numpy(), state["rejected"].numpy()
    users = _from_bytes(state["users"])
    noted = _from_bytes(state["noted"]) if "noted" in state else format_1.notes_of(state["counts"])
    is_named = state["is_named"] if "is_named" in state else format_1.votes_are_named(users)
    return Preferences(items, *pairs, users, noted, is_named)


def save_log(path: Path, log: Log) -> None:
    state: State = {"users": _as_bytes(log.users), "is_named": log.is_named}
    if isinstance(log, NamedLog):
        state["rows"] = {name: _column_state(log.steps[name]) for name in sorted(log.steps)}
        state["layout"] = {name: getattr(log, name) for name in NAMED_LOG_FIELDS}
        state["layout"] |= {"entries": list(log.entries)} if log.entries else {}
    else:
        state["steps"] = {name: torch.from_numpy(column) for name, column in log.steps.items()}
        state |= {"observations": log.observations} if log.observations else {}
    save_state(path, state | ({"mask_size": log.mask_size} if log.mask_size else {}))


def load_log(path: Path) -> Log:
    state = load_state(path)
    if "rows" in state:
        rows = {name: _column(column) for name, column in state["rows"].items()}
        stated = state["is_named"], state.get("mask_size", 0)
        return NamedLog(_from_bytes(state["users"]), rows, *stated, **state["layout"])
    steps = {name: column.numpy() for name, column in state["steps"].items()}
    log = Log(_from_bytes(state["users"]), steps, state.get("is_named"), state.get("mask_size", 0))
    log = replace(log, observations=state.get("observations"))
    return log if "is_named" in state else replace(log, is_named=format_1.log_is_named(log))


def save_table(path: Path, table: Table) -> None:
    state = {
        "names": list(table.columns),
        "columns": {str(at): _column_state(each) for at, each in enumerate(table.columns.values())},
        "index": torch.from_numpy(table.index),
        "target": _column_state(table.target),
        "users": _as_bytes(table.users),
        "prints": torch.from_numpy(table.prints.view(np.int64)),
        "is_named": table.is_named,
    }
    if table.styles:
        styles = {str(at): _column_state(each) for at, each in enumerate(table.styles.values())}
        state |= {"styled": list(table.styles), "styles": styles}
    save_state(path, state)


def load_table(path: Path) -> Table:
    state = load_state(path)
    return Table(
        {name: _column(state["columns"][str(at)]) for at, name in enumerate(state["names"])},
        state["index"].numpy().copy(),
        _column(state["target"]),
        _from_bytes(state["users"]),
        state["prints"].numpy().view(np.uint64).copy(),
        state["is_named"],
        {
            name: _column(state["styles"][str(at)])
            for at, name in enumerate(state.get("styled", ()))
        },
    )


def _column_state(column: Array) -> State:
    if not is_text(column):
        return {"numbers": torch.tensor(column)}
    texts, which = distinct(column)
    return {"texts": _as_bytes(texts), "which": torch.from_numpy(which)}


def _column(state: State) -> Array:
    if "numbers" in state:
        return np.array(state["numbers"].numpy())
    column: Array = np.array(_from_bytes(state["texts"]), object)[state["which"].numpy()]
    return column


def _as_bytes(value: object) -> torch.Tensor:
    """Encode a value as JSON in a tensor, since a safetensors header is limited to 100 MB."""
    text = json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass")
    return torch.from_numpy(np.frombuffer(text, np.uint8).copy())


def _from_bytes(tensor: torch.Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes())


def _content(stored: Any) -> Any:
    return stored if isinstance(stored, str) else tuple(map(tuple, stored))
