"""The pieces of a sweep that a worker does. Each can be done again, and goes on where it was."""

import os
import sys
from pathlib import Path
from typing import Literal, NamedTuple

from trl_unlearn.api import training
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.methods.base import Spreads, StoredRun
from trl_unlearn.methods.lookup import method_of
from trl_unlearn.store.opening import open_run


class Task(NamedTuple):
    """`start` is what a run's shards share, and `shards` is one `part` of them."""

    kind: Literal["start", "shards", "resume"]
    run: str
    working_folder: str
    part: int = 0
    parts: int = 1


def attempt(task: Task, import_path: list[str]) -> str | None:
    """Returns what went wrong, if anything. Files and modules are found as the sweep finds them."""
    folder = task.working_folder
    try:
        if not (Path(folder).is_dir() and Path(task.run).is_dir()):
            raise UserError(f"a worker cannot see {task.run}: all machines must share the folder")
        os.chdir(folder)
        sys.path += [each for each in (*import_path, folder) if each not in sys.path]
        if task.kind == "resume":
            training.resume(task.run)
        else:
            run = StoredRun(*open_run(task.run))
            method = method_of(run.config)
            assert isinstance(method, Spreads)
            method.train_part(run, None if task.kind == "start" else task.part, task.parts)
    except (RunError, UserError) as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
