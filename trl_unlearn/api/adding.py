"""The `add` command: gives a finished run more data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.api.training import resume
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.precision import usual_defaults
from trl_unlearn.core.report import Callback
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.methods.base import Addition, Grows
from trl_unlearn.methods.lookup import method_of
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.mentions import unnamed
from trl_unlearn.unlearning.rewriting import locked_run, rewriting, write_revised


@usual_defaults()
def add(
    run: str | os.PathLike[str],
    file: Any,
    *,
    steps: int | None = None,
    allow_repeats: bool = False,
    lost_rewards: Sequence[float] | None = None,
    device: str | None = None,
    env: Any = None,
    source: Any = None,
    network: Any = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Path:
    """Give a finished `logged` run more episodes, train it `steps` further, and return its folder.

    `file` is whatever `data.path` or `data=` of `train` takes.
    By default `steps` is half its first length. If it stops on the way, `resume` continues it.
    An `aligned` run takes no `steps`: it is trained again if its rounded gap changes.
    An episode that the run already has, from the same person, needs `allow_repeats`.
    `lost_rewards` lists rewards of this batch that mark a lost one, as `data.lost_rewards` does.
    """
    user_objects = UserObjects(env, source, network)
    if steps is not None and (type(steps) is not int or steps < 1):
        raise UserError(f"steps should be a whole number, 1 or more; got {steps!r}")
    with locked_run(run, "add", user_objects) as (stored, cleanup):
        folder, config = stored.folder, stored.config
        if not isinstance(method := method_of(config), Grows):
            raise UserError(
                f"{folder.path} is a {config.method} run, and only a logged one, such as "
                "exact_logged or exact_aligned, takes more episodes"
            )
        folder.require_finished()
        user_objects.require_named_in(config)
        batch = Addition(TableSource.of(file, "file"), steps, allow_repeats, device, lost_rewards)
        longer, revised = method.add(stored, batch, cleanup)
        kept = {path for each in revised for path in each.kept}
        forgotten = folder.read_forgotten()
        with rewriting(folder, unnamed(longer, forgotten), forgotten, kept) as staged:
            write_revised(staged, revised, device, progress)
    passed = {"env": env, "source": source, "network": network}
    return resume(folder.path, device=device, callback=callback, progress=progress, **passed)
