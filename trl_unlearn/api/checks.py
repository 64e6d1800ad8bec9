"""Checks of a command's arguments that need no torch, which takes seconds to import."""

import os
from pathlib import Path
from typing import Any

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.loading import METHODS
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.table_files import find_files, hub_name
from trl_unlearn.store.run_configs import read_config
from trl_unlearn.store.run_folder import RunFolder

FORMATS = ("pt2", "onnx", "adapter")


def check_run(run: Path, device: str | None = None) -> RunConfig | None:
    """Refuse a folder that is no run, or a device that is none, and return the run's config.

    Return None if only opening the run can tell: it is damaged, or in the middle of a deletion.
    """
    folder = RunFolder(run.expanduser())
    folder.require_run()
    if folder.staging.exists():
        return None
    try:
        config = read_config(folder)
    except UserError:
        return None
    return config if device is None else read_config(folder, {"device": device})


def check_runs(*runs: Path, device: str | None = None) -> None:
    """As `check_run`, for a command that also takes sweeps.

    Among several, one that exists need not be a run: a shell's `runs/*` takes in all that is there.
    """
    for run in runs:
        folder = RunFolder(run.expanduser())
        if not folder.was_sweep and (len(runs) == 1 or not folder.path.exists()):
            check_run(run, device)


def check_evaluation(
    run: Path, device: str, episodes: int, data: list[str] | None, gif: Path | None
) -> None:
    config = check_run(run, device)
    if config is None or config.method not in METHODS:  # Another package has its own rules.
        return
    folder, is_agent = RunFolder(run.expanduser()), config.value_of("env") is not None
    check_agent_options(config, is_agent, gif is not None, False, data is not None, gif)
    if data is not None:
        check_table(data)
    elif is_agent:
        read_config(folder, {"eval.episodes": episodes})
    for own in map(folder.of_seed, config.seeds) if config.seeds else [folder]:
        own.require_model()


def check_agent_options(
    config: RunConfig,
    is_agent: bool,
    plays: bool,
    has_others: bool,
    has_file: bool,
    gif: str | os.PathLike[str] | None,
) -> None:
    """Refuse options of `eval` that are for an agent, or that are for playing beside a file."""
    if not is_agent and (plays or has_others):
        purpose = "that could make a GIF" if gif else "and takes no environment, keys or --sample"
        raise UserError(f"a {config.method} run plays no episodes here {purpose}")
    if plays and has_file:
        raise UserError("an estimate from --data plays no episodes: it takes no environment or GIF")
    if gif is not None:
        check_gif(Path(gif))


def check_gif(gif: Path) -> None:
    """Check, before any episode is played, that the GIF can be written there."""
    path = gif.expanduser()
    # So that a slip cannot replace a model or a data file.
    if path.suffix.lower() != ".gif" or path.is_dir():
        raise UserError(f"the GIF needs a file name that ends in .gif, not {path}")
    folder = next(each for each in path.resolve().parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"cannot write {path}: {folder} is not a folder that can be written")


def check_table(paths: list[str]) -> None:
    """Refuse a missing file. A name with a colon may be a data set's, which its reader finds."""
    source = TableSource.of(paths, "FILE")
    if ":" not in paths[0] and not hub_name(source) and not all(map(os.path.isdir, paths)):
        find_files(source)


def export_format(given: Any) -> str:
    if (name := str(given).lower()) not in FORMATS:
        raise UserError(f"the format should be pt2, onnx or adapter, not {name!r:.40}")
    return name
