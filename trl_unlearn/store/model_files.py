"""Saves a model as two files: its public part, and under private/ any that holds people's rows.

The rows file has a digest of its model, but not the reverse, since a short text could be guessed
from a digest. New rows are written under a temporary name until their model is in place, so after a
crash the model's rows are in one of the two.
"""

import hashlib
import json
import time
from collections.abc import Iterable
from pathlib import Path

import torch

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.format_1.rows import with_marks
from trl_unlearn.core.personal import ROWS_APART, PersonalPart, rejoin, split
from trl_unlearn.core.state import State, load_state, save_state
from trl_unlearn.core.version import FORMAT_VERSION
from trl_unlearn.store.run_folder import RunFolder

# A reader retries, since it may come between the writes of the two files.
ATTEMPTS, PAUSE = 4, 0.05


def waiting_rows(folder: RunFolder) -> Path:
    """Return the path of new rows whose model is not written yet."""
    return folder.model_rows.with_suffix(".next.safetensors")


def save_model(folder: RunFolder, model: State, personal: Iterable[PersonalPart]) -> None:
    """Write a model, with any people's rows in it under private/."""
    version, waiting = {"format_version": FORMAT_VERSION}, waiting_rows(folder)
    public, rows = split(version | model, personal)
    if waiting.exists() and _is_for(waiting, folder):
        waiting.replace(folder.model_rows)
    if rows:
        folder.make_private()
        save_state(waiting, version | rows | {"model": _digest(public)})
    save_state(folder.model, public)
    if rows:
        waiting.replace(folder.model_rows)
    else:
        waiting.unlink(missing_ok=True)
        folder.model_rows.unlink(missing_ok=True)


def load_model(folder: RunFolder) -> State:
    """Read a model with its rows. An export and a run of format 1 have them in the one file."""
    for attempt in range(ATTEMPTS):
        time.sleep(attempt * PAUSE)
        model = load_state(folder.model)
        if ROWS_APART not in model:
            return with_marks(model)
        digest = _digest(model)
        for path in (waiting_rows(folder), folder.model_rows):
            if (rows := _load_if_there(path)) and rows["model"] == digest:
                rejoin(model, rows)
                return model
    if folder.model_rows.exists():
        raise UserError(
            f"{folder.model_rows} belongs to another model than {folder.model}: restore both "
            "from the same backup"
        )
    raise UserError(
        f"{folder.model_rows} is missing, and the model cannot work without it. It holds "
        f"{'; '.join(model[ROWS_APART])}. To use the model without private/, export it from the "
        "whole run with --with-personal-data"
    )


def _load_if_there(path: Path) -> State:
    try:
        return load_state(path)
    except UserError:
        if path.exists():
            raise
        return {}


def _is_for(path: Path, folder: RunFolder) -> bool:
    """Return whether these rows belong to the saved model. Damage counts as no, not as an error."""
    try:
        return bool(load_state(path, tensors=False)["model"] == _digest(load_state(folder.model)))
    except UserError:
        return False


def _digest(state: State) -> str:
    def of_tensor(tensor: torch.Tensor) -> str:
        return hashlib.sha256(tensor.numpy(force=True).tobytes()).hexdigest()

    return hashlib.sha256(json.dumps(state, sort_keys=True, default=of_tensor).encode()).hexdigest()
