"""The `eval` command: scores a run's model."""

import os
from pathlib import Path
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.methods.base import EvalOptions, StoredRun
from trl_unlearn.methods.lookup import method_of
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.opening import open_run


def evaluate(
    run: str | os.PathLike[str],
    *,
    episodes: int = 100,
    seed: int = 0,
    device: str = "cpu",
    env: Any = None,
    network: Any = None,
    mentor: Any = None,
    data: str | os.PathLike[str] | None = None,
    gif: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Score a run's model. An agent plays greedily, on episodes that it has not seen.

    `seed` chooses the episodes. The result has the mean `return`, and under `runs` each training
    seed's own figures. An agent with a mentor plays under its gate, and asks.
    Nothing is written but `gif`, a file that shows the first seed's first episode.

    A reward or Bayesian model is scored on the rows in `data`, or else on the run's held-out ones.
    """
    folder, config = open_run(run, {"device": device})
    if gif is not None and not method_of(config).plays_episodes:
        raise UserError(f"a {config.method} run plays no episodes here that could make a GIF")
    files = (None if each is None else Path(each).expanduser() for each in (data, gif))
    stored = StoredRun(folder, config, UserObjects(env=env, network=network, mentor=mentor))
    return method_of(config).evaluate(stored, EvalOptions(episodes, seed, *files))
