"""The `train` and `resume` commands."""

import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.loading import ConfigSource, Overrides, find_config, load_config, to_yaml
from trl_unlearn.core.errors import MentorError, RunError, UserError
from trl_unlearn.core.people import Forgotten
from trl_unlearn.core.precision import usual_defaults
from trl_unlearn.core.report import Callback, Report
from trl_unlearn.core.table_source import FROM_PYTHON, TableSource
from trl_unlearn.methods.base import Distributes
from trl_unlearn.methods.lookup import build_runner, method_of, training_context
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.privacy.distributed import ProcessGroup
from trl_unlearn.store import lineage
from trl_unlearn.store.hparams import write_hparams
from trl_unlearn.store.mean_curves import MeanCurves
from trl_unlearn.store.opening import (
    open_run,
    parent_run,
    require_as_checkpointed,
    seed_folders,
    summarise_seeds,
)
from trl_unlearn.store.run_configs import read_config, save_config
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.sweep_folder import swept_keys
from trl_unlearn.store.transaction import Transaction, finish_deletion
from trl_unlearn.unlearning.subjects import carried_over

# How often TensorBoard looks for new events.
RELOAD_SECONDS = 5


@usual_defaults()
def train(
    config: ConfigSource,
    *overrides: Overrides,
    out: str | os.PathLike[str] | None = None,
    data: Any = None,
    test_data: Any = None,
    env: Any = None,
    source: Any = None,
    network: Any = None,
    mentor: Any = None,
    callback: Callback | None = None,
    progress: bool = False,
    distributed: bool = False,
) -> Path:
    """Train a new run, and return its folder.

    `config` is a bundled name, a YAML path or a mapping. An override is a `"key=value"` string,
    a list of those, or a mapping. `env` and `source` are Gymnasium or TorchRL environments, or
    classes or functions that make one. `source` may be a list of those, and of mappings with the
    keys of `transfer.source`. `network` is an `nn.Module`, or a class or function that makes one
    from `(input_shape, outputs)`. `mentor` is a function from an observation to an action, or an
    `Agent`. `callback` gets a `Report` for each seed at each logged step, and stops the run
    with a checkpoint by returning False. With `distributed`, every process of a torchrun launch
    makes this call, and they share the steps of a private reward model.

    `data` and `test_data` stand for `data.path` and `data.test_path`. Each may be a pandas table,
    an Arrow table or a `datasets.Dataset`, of which only the run's own private copy is written.
    """
    user_objects, forgotten = UserObjects(env, source, network, mentor), forgotten_beside(config)
    tables = _table_overrides(data, test_data)
    settings = load_config(config, *overrides, user_objects.as_overrides(), tables)
    to_yaml(settings)  # A config that could not be stored is refused before any work.
    chosen = None if out is None else RunFolder(Path(out).expanduser())

    def lead(group: ProcessGroup | None) -> Path:
        with ExitStack() as cleanup:
            with creating(out):
                if chosen:
                    chosen.require_unused()
            parents = lineage.trace(settings)  # First, in case one forgets while it is read.
            configs = settings.for_each_seed()
            context = training_context(configs, user_objects, forgotten, cleanup, group=group)
            runner = build_runner(configs, context)
            with creating(out):
                folder = chosen or claim_default_folder(config)
                cleanup.enter_context(folder.locked())
                folder.require_unused()  # Another process may have got here first.
                folder.write_forgotten(forgotten)
                save_config(folder, settings)
            with _resumable(folder), _summarising_seeds(folder, settings):
                folders = open_seed_folders(folder, settings, cleanup, parents)
                with _drawing(folder, settings, callback) as report:
                    runner.train(folders, report, progress)
        return folder.path

    return _distributed(settings, forgotten, None, lead) if distributed else lead(None)


@usual_defaults()
def resume(
    run: str | os.PathLike[str],
    *,
    steps: int | None = None,
    device: str | None = None,
    data: Any = None,
    test_data: Any = None,
    env: Any = None,
    source: Any = None,
    network: Any = None,
    mentor: Any = None,
    callback: Callback | None = None,
    progress: bool = False,
    distributed: bool = False,
) -> Path:
    """Continue a run from its last checkpoint, and return its folder.

    A finished run is left as it is, unless `steps` raises its length. Pass `env`, `source`,
    `network` or `mentor` again if `train` was given one that cannot be imported. Pass `data`
    and `test_data` again if they were in memory, and the run has no copy of their rows.
    """
    overrides: dict[str, Any] = {"device": device} if device else {}
    folder, stored = open_run(run, overrides)
    if tables := _table_overrides(data, test_data):
        for key, table in tables.items():
            if stored.value_of(key) != FROM_PYTHON or table.paths:
                raise UserError(f"only a table in memory is passed again, and {key} is not one")
        stored = read_config(folder, overrides, tables)
    user_objects = UserObjects(env, source, network, mentor)
    user_objects.require_named_in(stored)

    def lead(group: ProcessGroup | None) -> Path:
        with ExitStack() as locks, _resumable(folder):
            locks.enter_context(folder.locked())
            Transaction(folder).settle()
            settings = stored
            if steps is not None and steps != stored.steps:
                settings = _lengthen(folder, steps, user_objects, device)
            groups = _unfinished_by_step(open_seed_folders(folder, settings, locks), settings)
            with _summarising_seeds(folder, settings):
                for members in groups:
                    with ExitStack() as cleanup:
                        folders, configs = list(members), list(members.values())
                        forgotten = folder.read_forgotten()
                        context = training_context(
                            configs, user_objects, forgotten, cleanup, folders[0], group
                        )
                        runner = build_runner(configs, context)
                        with _drawing(folder, settings, callback) as report:
                            if not runner.train(folders, report, progress):
                                break
                if settings.seeds and not groups and not _is_finished(folder, settings):
                    # The seeds were resumed one by one, or the run was killed at its very end.
                    MeanCurves(folder, seed_folders(folder, settings)).update()
        return folder.path

    if distributed:
        return _distributed(stored, folder.read_forgotten(), folder, lead)
    return lead(None)


def _table_overrides(data: Any, test_data: Any) -> dict[str, TableSource]:
    """Return the keys that the arguments `data` and `test_data` stand for."""
    given = {"data.path": (data, "data"), "data.test_path": (test_data, "test_data")}
    return {key: TableSource.of(*each) for key, each in given.items() if each[0] is not None}


def _is_finished(folder: RunFolder, config: RunConfig) -> bool:
    summary = folder.read_summary()
    return bool(summary.get("finished")) and config.steps in (None, summary["steps"])


def _unfinished_by_step(
    folders: Sequence[RunFolder], settings: RunConfig
) -> list[dict[RunFolder, RunConfig]]:
    """Group the unfinished seeds by step: a kill during a save leaves some a checkpoint behind."""
    by_step: dict[int, dict[RunFolder, RunConfig]] = {}
    for own, config in zip(folders, settings.for_each_seed(), strict=True):
        if not _is_finished(own, config):
            by_step.setdefault(require_as_checkpointed(own, config), {})[own] = config
        elif own.checkpoint.exists():
            require_as_checkpointed(own, config)
    return list(by_step.values())


def _distributed(
    config: RunConfig,
    forgotten: Forgotten,
    resumed: RunFolder | None,
    lead: Callable[[ProcessGroup], Path],
) -> Path:
    if not isinstance(method := method_of(config), Distributes):
        raise UserError(f"a {config.method} run does not train under torchrun; `sweep` spreads it")
    return method.run_distributed(config, forgotten, resumed, lead)


def forgotten_beside(config: ConfigSource) -> Forgotten:
    """Return whom the run of this config has forgotten, since the config cannot name them."""
    if isinstance(config, Mapping) or (path := find_config(config)).name != "config.yaml":
        return Forgotten()
    folder = RunFolder(path.parent)
    finish_deletion(folder)
    return carried_over(folder)


def _lengthen(
    folder: RunFolder, steps: int, user_objects: UserObjects, device: str | None
) -> RunConfig:
    """Raise `steps` in the stored config. Schedules and noise stay as they were planned."""
    if parent := parent_run(folder):
        raise UserError(f"{folder.path} is one seed of {parent.path}: lengthen that")
    old = read_config(folder)
    if (longer := old.lengthening(steps)) is None or old.steps is None:
        raise UserError(
            f"method {old.method} cannot be made longer, in case its schedules depend on steps"
        )
    if steps < old.steps:
        raise UserError(f"steps can only be raised, from {old.steps:,}")
    used = read_config(folder, longer, {"device": device or old.device})
    with ExitStack() as cleanup:  # What cannot fit is refused while the config is as it was.
        first = seed_folders(folder, used)[0]
        configs, forgotten = used.for_each_seed(), folder.read_forgotten()
        build_runner(configs, training_context(configs, user_objects, forgotten, cleanup, first))
    save_config(folder, read_config(folder, longer))
    return used


def claim_default_folder(config: ConfigSource) -> RunFolder:
    """Make a new folder under runs/. Runs that start in the same second each get their own."""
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
def creating(out: str | os.PathLike[str] | None) -> Iterator[None]:
    """Report an OSError as a failure to create `out`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot create {out or 'runs'}: {error.strerror or error}") from error


@contextmanager
def _resumable(folder: RunFolder) -> Iterator[None]:
    """Add to any error how the run can go on."""
    try:
        yield
    except (OSError, torch.OutOfMemoryError) as error:
        raise RunError(f"{error}; once that is mended, `resume` continues {folder.path}") from error
    except MentorError as error:
        raise RunError(
            f"{error}; there is a checkpoint, and `resume` continues {folder.path}"
        ) from error
    except RunError as error:
        raise RunError(f"{error}; {folder.path} stays as it was at its last checkpoint") from error
    except UserError:
        raise
    except BaseException as interruption:
        interruption.add_note(f"`resume` continues {folder.path}")
        raise


def open_seed_folders(
    folder: RunFolder,
    settings: RunConfig,
    cleanup: ExitStack,
    parents: Sequence[lineage.Parent] = (),
) -> list[RunFolder]:
    """Set up each seed's folder, and lock it, since it can be resumed by itself."""
    folders = seed_folders(folder, settings)
    if settings.seeds:
        for own, config in zip(folders, settings.for_each_seed(), strict=True):
            cleanup.enter_context(own.locked())
            if not own.config.exists() or (read_config(own).steps or 0) < (config.steps or 0):
                own.write_forgotten(folder.read_forgotten())
                save_config(own, config)
    if not folder.built_from.exists() and not any(own.checkpoint.exists() for own in folders):
        lineage.begin(parents or lineage.trace(settings), folder, folders)
    return folders


@contextmanager
def _drawing(
    folder: RunFolder, settings: RunConfig, callback: Callback | None
) -> Iterator[Callback | None]:
    """Give TensorBoard the run's settings, and yield a callback that keeps any mean up to date."""
    if not parent_run(folder):
        write_hparams(folder, settings, swept_keys(folder))
    if not settings.seeds:
        yield callback
        return
    mean, due = MeanCurves(folder, seed_folders(folder, settings)), -math.inf

    def update_and_report(report: Report) -> bool | None:
        nonlocal due
        if time.monotonic() >= due:
            mean.update()
            due = time.monotonic() + RELOAD_SECONDS
        return callback(report) if callback else None

    try:
        yield update_and_report
    finally:
        mean.update()


@contextmanager
def _summarising_seeds(folder: RunFolder, settings: RunConfig) -> Iterator[None]:
    try:
        yield
    finally:
        summarise_seeds(folder, settings)
