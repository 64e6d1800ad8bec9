"""A sweep's folder, which has a self-contained run for each point of a grid."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.loading import parse_override
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.files import replacing
from trl_unlearn.core.people import Forgotten
from trl_unlearn.core.stored import read_json, write_json
from trl_unlearn.store.mentions import unnamed
from trl_unlearn.store.opening import MAY_CHANGE
from trl_unlearn.store.run_configs import read_config, save_config
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.transaction import finish_deletion

MAX_RUNS = 10_000

Grid = Mapping[str, Sequence[Any]] | Sequence[str] | str


def read_grid(grid: Grid) -> dict[str, list[Any]]:
    """Return the values to try for each key, from a mapping or from `key=[a,b]` texts."""
    grid = [grid] if isinstance(grid, str) else grid
    pairs = grid.items() if isinstance(grid, Mapping) else map(parse_override, grid)
    axes: dict[str, list[Any]] = {}
    for key, values in pairs:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple | range) or not values:
            raise UserError(f"the grid's {key} should be a list of values, as in {key}=[a,b]")
        if key in axes:
            raise UserError(f"the grid has {key} twice")
        axes[key] = list(values[: MAX_RUNS + 1])
    if math.prod(map(len, axes.values())) > MAX_RUNS:
        raise UserError(f"a sweep may have at most {MAX_RUNS:,} runs")
    return axes


def points(axes: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]


@dataclass(frozen=True)
class SweepFolder:
    """Creates and reads a sweep. sweep.json has no values, so a deletion need not touch it."""

    path: Path

    @property
    def _plan(self) -> Path:
        return RunFolder(self.path).sweep_plan

    def exists(self) -> bool:
        """Return whether a sweep was made here, even if its runs have gone since."""
        return RunFolder(self.path).was_sweep

    def _run(self, number: int, count: int) -> str:
        return f"run_{number:0{len(str(count - 1))}}"

    def create(
        self, keys: Sequence[str], configs: Sequence[RunConfig], forgotten: Forgotten
    ) -> None:
        self.path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path.resolve()) as staged:
            for number, config in enumerate(configs):
                run = RunFolder(staged / self._run(number, len(configs)))
                run.path.mkdir(parents=True)
                run.write_forgotten(forgotten)
                save_config(run, config)
            plan = {"keys": list(keys), "runs": len(configs), "working_folder": str(Path.cwd())}
            write_json(staged / self._plan.name, plan)

    def read(self) -> tuple[list[str], list[RunFolder], Path]:
        """Return the grid's keys, the runs, and the folder that relative paths start from."""
        plan = read_json(self._plan, keys=list, runs=int, working_folder=str)
        keys, count = [str(key) for key in plan["keys"]], min(plan["runs"], MAX_RUNS)
        began_in = Path(plan["working_folder"])
        runs = [RunFolder(self.path / self._run(number, count)) for number in range(count)]
        for run in runs:
            run.require_run()
            finish_deletion(run)
        return keys, runs, began_in if began_in.is_dir() else Path.cwd()

    def present_runs(self) -> list[RunFolder]:
        """Return the runs that are in the folder, whether or not the grid made them."""
        inside = map(RunFolder, sorted(self.path.glob("*/")))
        # An export may have a config too, but it has a model and no summary.
        runs = [
            run
            for run in inside
            if run.private.exists()
            or run.summary.exists()
            or (run.config.exists() and not run.model.exists())
        ]
        if not runs:
            raise UserError(f"{self.path} is a sweep without its run_ folders")
        return runs

    def require_same(self, configs: Sequence[RunConfig]) -> None:
        runs = self.read()[1]
        stored = [read_config(run) for run in runs]
        if len(runs) == len(configs):
            forgotten = [run.read_forgotten() for run in runs]
            configs, stored = (list(map(unnamed, side, forgotten)) for side in (configs, stored))
        ours = [each.model_dump(exclude=MAY_CHANGE) for each in configs]
        if ours != [each.model_dump(exclude=MAY_CHANGE) for each in stored]:
            raise UserError(
                f"{self.path} holds another sweep: choose a new folder, or give that one as "
                "the config to continue it"
            )


def swept_keys(run: RunFolder) -> list[str]:
    """Return the keys of the grid that made this run, or none if no sweep did."""
    path = run.path.resolve()
    if not (path.name.startswith("run_") and (sweep := RunFolder(path.parent)).is_sweep):
        return []
    try:
        return [str(key) for key in read_json(sweep.sweep_plan, keys=list)["keys"]]
    except UserError:  # The run is whole without its sweep.
        return []
