"""The `predict` command: applies a run's model to a file."""

import os
from pathlib import Path
from typing import Any

from trl_unlearn.methods.base import StoredRun
from trl_unlearn.methods.lookup import method_of
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.opening import only_seed, open_run


def predict(
    run: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    device: str = "cpu",
    network: Any = None,
) -> dict[str, list[Any]]:
    """Return a reward, a prediction or an agent's `action` for each row of `file`, by column.

    The column is `reward` or, for a file of pairs, one for each side, such as `chosen_reward`.
    A Bayesian model gives `mean`, `std` and any `class`. A gate may make an `action` "ask".
    """
    folder, config = open_run(run, {"device": device})
    stored = StoredRun(only_seed(folder, config), config, UserObjects(network=network))
    return method_of(config).predict(stored, Path(file).expanduser())
