"""Reads a mentor's demonstrations, from the run's own copy or the user's file."""

from pathlib import Path
from typing import Any

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.data.demonstrations import read_demonstrations
from trl_unlearn.data.ids import settle_ids
from trl_unlearn.data.stored import load_log, save_log
from trl_unlearn.methods.base import Context
from trl_unlearn.store.run_folder import RunFolder


def find_demonstrations(context: Context[Any], codecs: Codecs) -> Log | None:
    """Return any demonstrations, unless a checkpoint already holds them among the answers."""
    config, user_filter, folder = context.config, context.user_filter, context.folder
    keys = config.mentor
    if keys.demonstrations is None or (folder and folder.checkpoint.exists()):
        return None
    if folder and folder.demonstrations.exists():
        return load_log(folder.demonstrations)
    path = Path(keys.demonstrations).expanduser()
    needs_users = keys.user_column is not None and bool(config.exclude_users)
    shown = read_demonstrations(
        path, codecs, keys.user_column, needs_users, user_filter, seeks_users=folder is None
    )
    settle_ids({"roster": [*filter(None, config.roster or ())], str(path): shown.users})
    observations = shown.steps["observation"]
    low, high = codecs.observations.bounds.astype(np.float32)
    if len(outside := np.argwhere((observations < low) | (observations > high))):
        row, entry = outside[0]
        raise UserError(
            f"{path} has {observations[row, entry]:g} for obs_{entry}, and the environment's "
            f"go from {low[entry]:g} to {high[entry]:g}"
        )
    return shown


def save_demonstrations(shown: Log | None, folder: RunFolder) -> None:
    if shown is not None and not folder.demonstrations.exists():
        folder.make_private()
        save_log(folder.demonstrations, shown)
