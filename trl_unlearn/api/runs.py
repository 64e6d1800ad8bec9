"""Opening a stored run."""

import os
from pathlib import Path
from typing import Any

from trl_unlearn.configs.loading import Config, load_config
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.state import State, load_state
from trl_unlearn.training.run_folder import RunFolder


def open_run(run: str | os.PathLike[str], *overrides: dict[str, Any]) -> tuple[RunFolder, Config]:
    folder = RunFolder(Path(run).expanduser())
    folder.require_run()
    return folder, load_config(folder.config, *overrides)


def seed_folders(folder: RunFolder, config: Config) -> list[RunFolder]:
    return [folder.of_seed(seed) for seed in config.seeds] if config.seeds else [folder]


def only_seed(folder: RunFolder, config: Config) -> RunFolder:
    first, *others = seed_folders(folder, config)
    if others:
        raise UserError(f"{folder.path} holds a run for each seed: name one, such as {first.path}")
    return first


def read_model(folder: RunFolder, *, tensors: bool = True) -> State:
    if not folder.model.exists():
        raise UserError(f"{folder.path} has no model yet: `resume` trains it")
    return load_state(folder.model, tensors=tensors)
