"""Finds the runs to compare, and groups those that differ only in seed. It needs no torch."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.private_keys import PRIVATE_KEYS
from trl_unlearn.core.errors import UserError
from trl_unlearn.store.run_configs import config_error, read_config
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.transaction import finish_deletion

# Runs that differ only in these are repeats of one experiment.
INCIDENTAL = {"seed", "seeds", "device", "threads", "speed", "log", "checkpoint"}


@dataclass(frozen=True)
class Seed:
    """One seed's run. `summary` is empty until the first checkpoint."""

    number: int
    folder: RunFolder
    summary: Mapping[str, Any]


@dataclass(frozen=True)
class Experiment:
    """The seeds of one table row. `settings` has the config's dotted keys, less `INCIDENTAL`."""

    name: str
    path: Path
    config: RunConfig
    settings: Mapping[str, Any]
    forgotten: int
    seeds: Sequence[Seed]


def find_experiments(paths: Sequence[Path], separate: bool, notes: list[str]) -> list[Experiment]:
    """Return the experiments in the order given, adding to `notes` any left out or not pooled."""
    given: dict[Path, Path] = {}
    for path in paths:
        if not path.exists() or (len(paths) == 1 and not RunFolder(path).was_sweep):
            RunFolder(path).require_run()
        if RunFolder(path).was_sweep or RunFolder(path).config.is_file():
            given.setdefault(path.resolve(), path)
        else:  # A shell's `runs/*` takes in whatever else is there.
            notes.append(f"{path} is left out: it is not a run.")
    if not given:
        raise UserError("none of these is a run folder or a sweep")

    found: dict[Path, Experiment] = {}
    for path, name in zip(given.values(), _short_names(list(given.values())), strict=True):
        prefix = f"{name}: " if len(given) > 1 else ""
        for each in _of_sweep(path, prefix) if RunFolder(path).was_sweep else [_of_run(path, name)]:
            found.setdefault(each.path.resolve(), each)
    experiments = list(found.values())
    return _with_own_names(experiments if separate else _pooled(experiments, notes))


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest unique suffix of each path. A seed's folder keeps its run's name."""
    whole = [Path(os.path.abspath(path)).parts for path in paths]  # noqa: PTH100 - keeps links
    names = []
    for parts in whole:
        length = 2 if parts[-1].startswith("seed_") else 1
        while length < len(parts) and sum(each[-length:] == parts[-length:] for each in whole) > 1:
            length += 1
        names.append(Path(*parts[-length:]).as_posix())
    return names


def _of_run(path: Path, name: str) -> Experiment:
    folder = RunFolder(path)
    folder.require_run()
    finish_deletion(folder)
    try:
        config = read_config(folder)
    except UserError as error:
        raise config_error(folder, error) from error
    folders = {seed: folder.of_seed(seed) for seed in config.seeds or ()} or {config.seed: folder}
    seeds = [Seed(number, own, _read_summary(own)) for number, own in folders.items()]
    settings = dict(_dotted(config.model_dump(exclude=INCIDENTAL)))
    return Experiment(name, path, config, settings, len(folder.read_forgotten().hashes), seeds)


def _read_summary(folder: RunFolder) -> Mapping[str, Any]:
    summary = folder.read_summary()
    if summary and not all(isinstance(each, int | float) for each in summary["metrics"].values()):
        raise UserError(f"{folder.summary} is damaged: it lacks its step or its metrics")
    return summary


def _dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def differing_keys(experiments: Sequence[Experiment]) -> list[str]:
    first, *others = (each.settings for each in experiments)
    keys = dict.fromkeys(key for each in (first, *others) for key in each)
    return [key for key in keys if any(each.get(key) != first.get(key) for each in others)]


def _of_sweep(path: Path, prefix: str) -> list[Experiment]:
    """Read a sweep's runs, each named by its point of the grid."""
    runs = [_of_run(each, prefix + each.name) for each in sorted(path.glob("run_[0-9]*/"))]
    if not runs:
        raise UserError(f"{path} is a sweep without its run_ folders")
    keys = differing_keys(runs)
    if "method" in keys:  # Each method has its own keys, which would fill the name.
        keys = [key for key in keys if all(key in run.settings for run in runs)]

    def point(run: Experiment) -> str:
        # The names go into tables and plots, which no deletion reaches.
        hidden = {key: f"({run.path.name})" for key in PRIVATE_KEYS if run.settings.get(key)}
        shown = {**run.settings, **hidden}
        return " ".join(f"{key}={_as_typed(shown.get(key))}" for key in keys)

    return [replace(run, name=prefix + point(run)) for run in runs] if keys else runs


def _as_typed(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _pooled(experiments: Sequence[Experiment], notes: list[str]) -> list[Experiment]:
    """Merge runs with equal settings, unless they repeat a seed, which is no new evidence."""
    pools = []
    for alike in _split(experiments, lambda each: [each.settings, each.forgotten]):
        if _seeds_differ(alike):
            pools.append(alike)
            continue
        notes.append(
            f"{alike[0].name} and {len(alike) - 1} more have the same settings but repeat a seed, "
            "so they are not one row."
        )
        for beside in _split(alike, lambda each: str(each.path.resolve().parent)):
            pools += [beside] if _seeds_differ(beside) else [[each] for each in beside]
    order = {each.path: at for at, each in enumerate(experiments)}
    return [_joined(pool) for pool in sorted(pools, key=lambda pool: order[pool[0].path])]


def _split(
    experiments: Sequence[Experiment], key: Callable[[Experiment], object]
) -> list[list[Experiment]]:
    groups: dict[str, list[Experiment]] = {}
    for each in experiments:
        groups.setdefault(json.dumps(key(each), sort_keys=True), []).append(each)
    return list(groups.values())


def _seeds_differ(experiments: Sequence[Experiment]) -> bool:
    numbers = [seed.number for each in experiments for seed in each.seeds]
    return len(set(numbers)) == len(numbers)


def _joined(pool: Sequence[Experiment]) -> Experiment:
    first, names = pool[0], {each.name for each in pool}
    name = first.name if len(names) == 1 else f"{first.name} and {len(pool) - 1} more"
    return replace(first, name=name, seeds=[seed for each in pool for seed in each.seeds])


def _with_own_names(experiments: Sequence[Experiment]) -> list[Experiment]:
    uses = Counter(each.name for each in experiments)
    return [
        replace(each, name=f"{each.name} ({each.path.name})") if uses[each.name] > 1 else each
        for each in experiments
    ]
