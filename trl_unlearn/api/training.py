"""`train` and `resume`."""

import itertools
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from trl_unlearn.api.cohort import Cohort
from trl_unlearn.api.models import open_run, seed_folders
from trl_unlearn.api.progress import mean_metrics
from trl_unlearn.api.provided import Provided
from trl_unlearn.configs.loading import ConfigSource, Overrides, load_config, to_yaml
from trl_unlearn.configs.schema import Config
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.files import write_text
from trl_unlearn.core.report import Callback
from trl_unlearn.core.state import load_state
from trl_unlearn.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def train(
    config: ConfigSource,
    *overrides: Overrides,
    out: str | os.PathLike[str] | None = None,
    env: Any = None,
    source: Any = None,
    network: Any = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Path:
    """Train a new run, and return its folder.

    `config` is a bundled name, a YAML path or a mapping. An override is a `"key=value"` string,
    a list of those, or a mapping. `env` and `source` are Gymnasium or TorchRL environments, or
    classes or functions that make one. `network` is an `nn.Module`, or a class or function that
    makes one from `(input_shape, outputs)`. `callback` gets a `Report` for each seed at each
    logged step, and stops the run with a checkpoint by returning False.
    """
    provided = Provided(env, source, network)
    settings = load_config(config, *overrides, provided.as_overrides())
    config_text = to_yaml(settings)
    folder = RunFolder(_default_folder(config) if out is None else Path(out).expanduser())
    with ExitStack() as cleanup:
        with _creating(folder):
            folder.require_unused()
        cohort = Cohort(settings.for_each_seed(), provided, cleanup)
        with _creating(folder):
            cleanup.enter_context(folder.locked())
            folder.require_unused()  # Another process may have got here first.
            write_text(folder.config, config_text)
        if settings.steps < settings.dqn.warmup + settings.dqn.train_every:
            logger.warning(
                "the run ends within dqn.warmup=%d steps, before any update", settings.dqn.warmup
            )
        with _resumable(folder):
            cohort.train(_open_seed_folders(folder, settings, cleanup), callback, progress)
            _summarise_seeds(folder, settings)
    return folder.path


def resume(
    run: str | os.PathLike[str],
    *,
    device: str | None = None,
    env: Any = None,
    source: Any = None,
    network: Any = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Path:
    """Continue a run from its last checkpoint, and return its folder.

    A finished run is left as it is. Pass `env`, `source` or `network` again if `train` was given
    one that cannot be imported.
    """
    folder, settings = open_run(run, {"device": device} if device else {})
    provided = Provided(env, source, network)
    with ExitStack() as locks, _resumable(folder):
        locks.enter_context(folder.locked())
        # A kill while the seeds were being saved leaves some a checkpoint behind the others.
        by_step: dict[int, dict[RunFolder, Config]] = {}
        folders = _open_seed_folders(folder, settings, locks)
        for own, config in zip(folders, settings.for_each_seed(), strict=True):
            if not own.read_summary().get("finished"):
                by_step.setdefault(_checkpoint_step(own), {})[own] = config
        for members in by_step.values():
            with ExitStack() as cleanup:
                cohort = Cohort(list(members.values()), provided, cleanup)
                if not cohort.train(list(members), callback, progress):
                    break
        _summarise_seeds(folder, settings)
    return folder.path


def _default_folder(config: ConfigSource) -> Path:
    name = "run" if isinstance(config, Mapping) else Path(config).stem
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
    return next(path for path in candidates if not path.exists())


@contextmanager
def _creating(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot create {folder.path}: {error.strerror or error}") from error


@contextmanager
def _resumable(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"{error}; once that is mended, `resume` continues {folder.path}") from error
    except RunError as error:
        raise RunError(f"{error}; {folder.path} stays as it was at its last checkpoint") from error
    except UserError:
        raise
    except BaseException as interruption:
        interruption.add_note(f"`resume` continues {folder.path}")
        raise


def _open_seed_folders(folder: RunFolder, settings: Config, cleanup: ExitStack) -> list[RunFolder]:
    """Each is locked too, since a seed's folder is a run that can be resumed by itself."""
    folders = seed_folders(folder, settings)
    if settings.seeds:
        for own, config in zip(folders, settings.for_each_seed(), strict=True):
            cleanup.enter_context(own.locked())
            if not own.config.exists():
                write_text(own.config, to_yaml(config))
    return folders


def _checkpoint_step(folder: RunFolder) -> int:
    if folder.checkpoint.exists():
        step: int = load_state(folder.checkpoint, tensors=False)["step"]
        return step
    if folder.summary.exists():
        raise UserError(
            f"{folder.path} cannot be resumed: private/{folder.checkpoint.name} is missing"
        )
    return 0


def _summarise_seeds(folder: RunFolder, settings: Config) -> None:
    summaries = [own.read_summary() for own in seed_folders(folder, settings)]
    if settings.seeds and all(summaries):
        folder.write_summary(
            {
                "seeds": settings.seeds,
                **{key: summaries[0][key] for key in ("method", "steps", "device", "versions")},
                "step": min(summary["step"] for summary in summaries),
                "finished": all(summary["finished"] for summary in summaries),
                "metrics": mean_metrics([summary["metrics"] for summary in summaries]),
            }
        )
