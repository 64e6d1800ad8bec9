"""Where a mentor's demonstrations come from: the run's own copy, or the user's file."""

from pathlib import Path

import numpy as np

from trl_unlearn.configs.agents import ActingConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import UserFilter
from trl_unlearn.data.demonstrations import read_demonstrations
from trl_unlearn.data.ids import settle_ids
from trl_unlearn.data.stored import load_log, save_log
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.store.run_folder import RunFolder


def find_demonstrations(
    config: ActingConfig, targets: EnvFactory, user_filter: UserFilter, folder: RunFolder | None
) -> Log | None:
    """None once the run has a checkpoint, which holds them among the answers."""
    keys = config.mentor
    if keys.demonstrations is None or (folder and folder.checkpoint.exists()):
        return None
    if folder and folder.demonstrations.exists():
        return load_log(folder.demonstrations)
    path = Path(keys.demonstrations).expanduser()
    needs_users = keys.user_column is not None and bool(config.exclude_users)
    shown = read_demonstrations(
        path, targets.codecs, keys.user_column, needs_users, user_filter, seeks_users=folder is None
    )
    settle_ids({"roster": [*filter(None, config.roster or ())], str(path): shown.users})
    observations, (low, high) = shown.steps["observation"], targets.bounds().astype(np.float32)
    if len(outside := np.argwhere((observations < low) | (observations > high))):
        row, entry = outside[0]
        raise UserError(
            f"{path} has {observations[row, entry]:g} for obs_{entry}, and the environment's "
            f"go from {low[entry]:g} to {high[entry]:g}"
        )
    return shown


def keep_demonstrations(shown: Log | None, folder: RunFolder) -> None:
    if shown is not None and not folder.demonstrations.exists():
        folder.make_private()
        save_log(folder.demonstrations, shown)
