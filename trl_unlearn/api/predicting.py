"""`predict`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from trl_unlearn.api.loading import load
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.interfaces import ASK
from trl_unlearn.data.logs import read_observations
from trl_unlearn.data.responses import read_responses
from trl_unlearn.methods.rl.networks import load_policy
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.opening import only_seed, open_run
from trl_unlearn.training.devices import resolve_device

ROWS_PER_PASS = 1024


def predict(
    run: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    device: str = "cpu",
    network: Any = None,
) -> dict[str, list[Any]]:
    """A reward, a prediction or an agent's `action` for each row of `file`, in order, by column.

    The column is `reward` or, for a file of pairs, one for each side, such as `chosen_reward`.
    A Bayesian model gives `mean`, `std` and any `class`. A gate may make an `action` "ask".
    """
    folder, config = open_run(run, {"device": device})
    if isinstance(config, BayesConfig):
        from trl_unlearn.methods.bayes.model import predict_bayes

        own, user_objects = only_seed(folder, config), UserObjects(network=network)
        return predict_bayes(own, config, user_objects, Path(file).expanduser())
    if not isinstance(config, RewardConfig):
        own, user_objects = only_seed(folder, config), UserObjects(network=network)
        policy, codecs = load_policy(own, user_objects, resolve_device(config.device))
        rows = read_observations(Path(file).expanduser(), codecs.observations)
        passes = np.split(rows, range(ROWS_PER_PASS, len(rows), ROWS_PER_PASS))
        actions = np.concatenate([policy.act(some[None])[0] for some in passes])
        numbers = (actions + codecs.actions.lowest).astype(object)
        return {"action": np.where(actions == ASK, "ask", numbers).tolist()}
    columns = read_responses(Path(file).expanduser(), texts=config.reward.backbone is not None)
    model = load(run, device=device)
    return {
        f"{name}_reward" if len(columns) > 1 else "reward": model.score(responses).tolist()
        for name, responses in columns.items()
    }
