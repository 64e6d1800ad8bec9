"""The `load` function: opens a run's model in Python."""

import os
from typing import Any

from trl_unlearn.methods.lookup import load_run
from trl_unlearn.methods.user_objects import UserObjects


def load(run: str | os.PathLike[str], *, network: Any = None, device: str = "cpu") -> Any:
    """Load a run's or an export's `Agent`, `RewardModel` or `BayesModel`.

    Only a model that holds people's rows, as a gate does, needs the run's `private/`.
    Pass `network` again if the run was given one that cannot be imported.
    """
    return load_run(run, UserObjects(network=network), device)
