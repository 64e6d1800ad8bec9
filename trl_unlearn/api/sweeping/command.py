"""The `sweep` command: trains a grid of configs on several workers."""

import functools
import logging
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from trl_unlearn.api.sweeping.executors import Executor, LocalExecutor, RayExecutor, WorkerLostError
from trl_unlearn.api.sweeping.tasks import Task
from trl_unlearn.api.training import (
    claim_default_folder,
    creating,
    forgotten_beside,
    open_seed_folders,
)
from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.loading import ConfigSource, Overrides, load_config
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import Forgotten
from trl_unlearn.core.precision import usual_defaults
from trl_unlearn.methods.base import Spreads
from trl_unlearn.methods.lookup import build_runner, method_of, training_context
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.run_configs import read_config
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.sweep_folder import Grid, SweepFolder, points, read_grid
from trl_unlearn.training.progress import progress_bar

logger = logging.getLogger(__name__)

TRIES = 3
# Each process takes some of the GPU's memory for CUDA itself.
MOST_ON_A_GPU = 4


@usual_defaults()
def sweep(
    config: ConfigSource,
    *overrides: Overrides,
    grid: Grid = (),
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    address: str | None = None,
    spread_shards: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Train a run for each point of a grid, several at once.

    `grid` maps keys to lists of values, or is a list of `"key=[a,b]"`. The same call again, or
    the sweep's folder as `config`, continues a stopped sweep. With `address`, the workers are
    those of a Ray cluster. With `spread_shards`, they also share each sharded run.

    Returns the `folder`, and for each of its `runs` the `run`, `settings`, `metrics` and `error`.
    A run that fails does not stop the others.
    """
    if workers is not None and not (isinstance(workers, int) and workers > 0):
        raise UserError(f"workers should be a whole number, 1 or more, not {workers!r}")
    with ExitStack() as cleanup:
        executor = LocalExecutor() if address is None else RayExecutor(address)
        cleanup.callback(executor.close)
        folder = _open(config, overrides, read_grid(grid), out, spread_shards)
        cleanup.enter_context(RunFolder(folder.path).locked())
        keys, runs, working_folder = folder.read()
        configs = {run: read_config(run) for run in runs}
        workers = workers or _default_workers(executor, list(configs.values()))
        pool = cleanup.enter_context(ThreadPoolExecutor(workers))
        cleanup.callback(executor.stop)
        scheduler = _Scheduler(executor, pool, configs, progress)
        try:
            scheduler.finish(str(working_folder), workers if spread_shards else 1)
        except BaseException as interruption:
            interruption.add_note(f"`sweep {folder.path}` continues it")
            raise
    rows = [
        {
            "run": str(run.path),
            "settings": {key: _value(configs[run], key) for key in keys},
            "metrics": run.read_summary().get("metrics", {}),
            "error": scheduler.errors.get(run),
        }
        for run in runs
    ]
    return {"folder": str(folder.path), "runs": rows}


def _default_workers(executor: Executor, configs: Sequence[RunConfig]) -> int:
    workers = max(1, executor.cores() // max(each.threads or 1 for each in configs))
    on_a_gpu = torch.cuda.is_available() and any(each.training_device != "cpu" for each in configs)
    is_local = isinstance(executor, LocalExecutor)
    most = MOST_ON_A_GPU * max(1, torch.cuda.device_count())
    return min(workers, most) if on_a_gpu and is_local else workers


def _value(config: RunConfig, key: str) -> Any:
    return functools.reduce(operator.getitem, key.split("."), config.model_dump())


def _open(
    source: ConfigSource,
    overrides: Sequence[Overrides],
    axes: Mapping[str, Sequence[Any]],
    out: str | os.PathLike[str] | None,
    spread_shards: bool,
) -> SweepFolder:
    if not isinstance(source, Mapping) and (own := SweepFolder(Path(source).expanduser())).exists():
        if any(overrides) or axes or out is not None:
            raise UserError(f"{own.path} is a sweep, which goes on with its own grid and settings")
        return own
    configs = [load_config(source, *overrides, point) for point in points(axes)]
    if len({each.model_dump_json() for each in configs}) < len(configs):
        raise UserError("two points of the grid give the same config")
    if spread_shards and not any(isinstance(method_of(each), Spreads) for each in configs):
        raise UserError(f"a {configs[0].method} run has no shards to spread")
    chosen = None if out is None else SweepFolder(Path(out).expanduser())
    if chosen and chosen.exists():
        chosen.require_same(configs)
        return chosen
    with creating(out):
        if chosen and chosen.path.exists() and any(chosen.path.iterdir()):
            raise UserError(f"{chosen.path} exists and is not an empty folder: choose another")
    _try_out(configs, points(axes), forgotten := forgotten_beside(source))
    with creating(out):
        folder = chosen or SweepFolder(claim_default_folder(source).path)
        folder.create(list(axes), configs, forgotten)
    return folder


def _try_out(
    configs: Sequence[RunConfig], grid: Sequence[Mapping[str, Any]], forgotten: Forgotten
) -> None:
    """Build one run for each name or path in the grid, which the schema alone cannot check."""
    tried: set[str] = set()
    for config, point in zip(configs, grid, strict=True):
        if config.value_of("mentor.is_a_person"):
            raise UserError("a sweep's workers have no terminal at which to ask a mentor")
        names = {"", *(repr(pair) for pair in point.items() if isinstance(pair[1], str | Mapping))}
        if names - tried:
            tried |= names
            # On the CPU, since the workers' devices may not be here.
            here = config.for_each_seed()[0].model_copy(update={"device": "cpu"})
            with ExitStack() as cleanup:
                build_runner([here], training_context([here], UserObjects(), forgotten, cleanup))
    private = [each for each in configs if each.value_of("privacy.epsilon")]
    if len(private) > 1:
        logger.warning("each of the %d private runs spends its own epsilon", len(private))


class _Scheduler:
    """Submits tasks, and retries one whose worker is lost. A run with an error gets no more."""

    def __init__(
        self,
        executor: Executor,
        pool: ThreadPoolExecutor,
        configs: Mapping[RunFolder, RunConfig],
        progress: bool,
    ) -> None:
        self._executor, self._pool = executor, pool
        self._configs, self._progress = configs, progress
        self.errors: dict[RunFolder, str] = {}

    def finish(self, folder: str, parts: int) -> None:
        runs = [run for run in self._configs if not run.read_summary().get("finished")]
        if parts > 1:
            sharded = [run for run in runs if isinstance(method_of(self._configs[run]), Spreads)]
            with ExitStack() as locks:
                for run in sharded:
                    locks.enter_context(run.locked())
                    open_seed_folders(run, self._configs[run], locks)
                self._run_all("starts", sharded, lambda path: [Task("start", path, folder)])
                self._run_all(
                    "shards",
                    sharded,
                    lambda path: [Task("shards", path, folder, at, parts) for at in range(parts)],
                )
        self._run_all("runs", runs, lambda path: [Task("resume", path, folder)])

    def _run_all(
        self, label: str, runs: Sequence[RunFolder], tasks: Callable[[str], Sequence[Task]]
    ) -> None:
        try:
            futures = {
                self._pool.submit(self._run_with_retries, task, self._configs[run]): run
                for run in runs
                if run not in self.errors
                for task in tasks(str(run.path.resolve()))
            }
            with progress_bar(label, 0, len(futures), self._progress and bool(futures)) as show:
                for done, future in enumerate(as_completed(futures), 1):
                    if error := future.result():
                        self.errors.setdefault(futures[future], error)
                    show(done, None)
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> None:
        """Stop the workers and wait, so that no lock is released while one may still write."""
        try:
            self._executor.stop()
            logger.warning("waiting for the workers to save; a second Ctrl-C kills them")
            self._pool.shutdown(cancel_futures=True)
        except BaseException:
            self._executor.stop(at_once=True)
            self._pool.shutdown(cancel_futures=True)

    def _run_with_retries(self, task: Task, config: RunConfig) -> str | None:
        for _ in range(TRIES):
            with suppress(WorkerLostError):
                return self._executor.do(
                    task, config.threads or 1, config.device.startswith("cuda")
                )
        return f"its worker was lost {TRIES} times, perhaps for want of memory"
