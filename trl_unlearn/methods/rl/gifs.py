"""Finds out, before an evaluation, whether its GIF can be made."""

import os
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym

from trl_unlearn.configs.agents import ActingConfig
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.rollout.video import Filmed, frame_of

MODE = "rgb_array"


def gif_path(gif: str | os.PathLike[str]) -> Path:
    path = Path(gif).expanduser()
    # So that a slip cannot replace a model or a data file.
    if path.suffix.lower() != ".gif" or path.is_dir():
        raise UserError(f"the GIF needs a file name that ends in .gif, not {path}")
    folder = next(each for each in path.resolve().parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"cannot write {path}: {folder} is not a folder that can be written")
    return path


def filmed_copy(
    config: ActingConfig | NoisyConfig, user_objects: UserObjects, cleanup: ExitStack
) -> Filmed:
    env = _rendering(config, user_objects)
    cleanup.callback(env.close)
    try:
        env.reset(seed=0)
        frame_of(env)
    except Exception as error:
        raise UserError(f"env cannot be recorded: {type(error).__name__}: {error}") from error
    return Filmed(env)


def _rendering(config: ActingConfig | NoisyConfig, user_objects: UserObjects) -> gym.Env[Any, Any]:
    make = user_objects.target_maker(config)
    if (plain := make()).render_mode == MODE:
        return plain
    with closing(plain):
        if MODE not in plain.metadata.get("render_modes", ()):
            raise UserError(
                f"env cannot be recorded: {type(plain.unwrapped).__name__} has no {MODE!r} in "
                "its metadata['render_modes']"
            )
    keys = config.env.model_copy(update={"kwargs": config.env.kwargs | {"render_mode": MODE}})
    with suppress(UserError):
        return user_objects.target_maker(config.model_copy(update={"env": keys}))()
    # It is already made, or its function takes no mode. Most tasks read that only as they render.
    env = make()
    env.unwrapped.render_mode = MODE
    return env
