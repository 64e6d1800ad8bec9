"""`train` and `resume`."""

import itertools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from trl_unlearn.api.cohort import Cohort
from trl_unlearn.api.progress import mean_metrics
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.runs import open_run, seed_folders
from trl_unlearn.configs.loading import Config, ConfigSource, Overrides, load_config, to_yaml
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.files import write_text
from trl_unlearn.core.report import Callback
from trl_unlearn.core.state import load_state
from trl_unlearn.training.run_folder import RunFolder

# Changing any other key would make the saved config untrue of the steps already taken.
MAY_CHANGE_ON_RESUME = {"device", "threads", "log", "checkpoint"}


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
    chosen = None if out is None else RunFolder(Path(out).expanduser())
    with ExitStack() as cleanup:
        with _creating(out):
            if chosen:
                chosen.require_unused()
        cohort = Cohort(settings.for_each_seed(), provided, cleanup)
        with _creating(out):
            folder = chosen or _claim_default_folder(config)
            cleanup.enter_context(folder.locked())
            folder.require_unused()  # Another process may have got here first.
            write_text(folder.config, config_text)
        with _resumable(folder), _summarising_seeds(folder, settings):
            cohort.train(_open_seed_folders(folder, settings, cleanup), callback, progress)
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
    provided.require_named_in(settings)
    with ExitStack() as locks, _resumable(folder):
        locks.enter_context(folder.locked())
        # A kill while the seeds were being saved leaves some a checkpoint behind the others.
        by_step: dict[int, dict[RunFolder, Config]] = {}
        folders = _open_seed_folders(folder, settings, locks)
        configs: Sequence[Config] = settings.for_each_seed()
        for own, config in zip(folders, configs, strict=True):
            is_finished = own.read_summary().get("finished")
            if own.checkpoint.exists() or not is_finished:
                step = _checkpoint_step(own, config)
                if not is_finished:
                    by_step.setdefault(step, {})[own] = config
        with _summarising_seeds(folder, settings):
            for members in by_step.values():
                with ExitStack() as cleanup:
                    cohort = Cohort(list(members.values()), provided, cleanup, next(iter(members)))
                    if not cohort.train(list(members), callback, progress):
                        break
    return folder.path


def _claim_default_folder(config: ConfigSource) -> RunFolder:
    """Making the folder claims it, so runs that start in the same second each get their own."""
    name = "run" if isinstance(config, Mapping) else Path(config).stem
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    path, later = Path("runs", stem), itertools.count(2)
    while True:
        try:
            path.mkdir()
            return RunFolder(path)
        except FileExistsError:
            path = Path("runs", f"{stem}-{next(later)}")


@contextmanager
def _creating(out: str | os.PathLike[str] | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot create {out or 'runs'}: {error.strerror or error}") from error


@contextmanager
def _resumable(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (OSError, torch.OutOfMemoryError) as error:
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
        configs: Sequence[Config] = settings.for_each_seed()
        for own, config in zip(folders, configs, strict=True):
            cleanup.enter_context(own.locked())
            if not own.config.exists():
                write_text(own.config, to_yaml(config))
    return folders


def _checkpoint_step(folder: RunFolder, config: Config) -> int:
    """Refuses a folder that training on from there would spoil."""
    if not folder.checkpoint.exists():
        if folder.summary.exists() or folder.model.exists():
            raise UserError(
                f"{folder.path} cannot be resumed: private/{folder.checkpoint.name} is missing"
            )
        return 0
    saved = load_state(folder.checkpoint, tensors=False)
    now, then = (
        each.model_dump(exclude=MAY_CHANGE_ON_RESUME)
        for each in (config, load_config(saved["config"]))
    )
    if changed := [key for key in now if now[key] != then.get(key)]:
        raise UserError(
            f"{', '.join(changed)} changed in the config since {folder.path} was checkpointed: "
            "undo that, or train a new run from it"
        )
    return int(saved["step"])


@contextmanager
def _summarising_seeds(folder: RunFolder, settings: Config) -> Iterator[None]:
    try:
        yield
    finally:
        _summarise_seeds(folder, settings)


def _summarise_seeds(folder: RunFolder, settings: Config) -> None:
    summaries = [own.read_summary() for own in seed_folders(folder, settings)]
    if settings.seeds and all(summaries):
        folder.write_summary(
            {
                "seeds": settings.seeds,
                **{key: summaries[0][key] for key in ("method", "steps", "device", "versions")},
                **{key: summaries[0][key] for key in ("privacy", "data") if key in summaries[0]},
                "step": min(summary["step"] for summary in summaries),
                "finished": all(summary["finished"] for summary in summaries),
                "metrics": mean_metrics([summary["metrics"] for summary in summaries]),
            }
        )
