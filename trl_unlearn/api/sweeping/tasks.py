"""The units of work of a sweep. Each can be retried, and resumes where it stopped."""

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
    """One job for a worker: a run's shared `start`, one `part` of its `shards`, or `resume`."""

    kind: Literal["start", "shards", "resume"]
    run: str
    working_folder: str
    part: int = 0
    parts: int = 1


def attempt(task: Task, import_path: list[str]) -> str | None:
    """Run a task in the sweep's folder and import path. Return its error message, if any."""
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
