"""The usual preprocessing of a game's screen (Mnih et al., 2015)."""

import re
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TransformObservation
from PIL import Image

from trl_unlearn.core.errors import UserError

SIDE, STACK = 84, 4
NEEDS_THE_EXTRA = "Atari games need the extra `atari`: pip install 'trl_unlearn[atari]'"


def register_any_atari(env_id: str) -> None:
    """Import ALE, which registers its games, if this is the id of one."""
    if re.fullmatch(r"ALE/.*|\w+NoFrameskip-v[04]", env_id):
        try:
            import ale_py
            import cv2  # noqa: F401
        except ImportError as missing:
            raise UserError(NEEDS_THE_EXTRA) from missing
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # Each copy prints a banner.


def _is_a_screen(space: gym.Space[Any]) -> bool:
    shape = space.shape or ()
    return space.dtype == np.uint8 and shape[2:] == (3,) and min(shape[:2]) >= SIDE


def _small_and_grey(screen: Any) -> Any:
    return np.asarray(
        Image.fromarray(screen).convert("L").resize((SIDE, SIDE), Image.Resampling.BOX)
    )


class UsualFrames(gym.Wrapper[Any, Any, Any, Any]):
    """Turns a colour screen into a stack of the last four, in grey and 84 pixels a side.

    In an Atari game a step is also four frames, of which it shows the brighter of the last two, and
    an episode begins with up to 30 frames of doing nothing. Other observations stay as they are.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        if not _is_a_screen(env.observation_space):
            super().__init__(env)
        elif hasattr(game := env.unwrapped, "ale"):
            # ALE has no setter. Its own skipping would show one frame, in which sprites flicker.
            game._frameskip = 1  # type: ignore[attr-defined]
            super().__init__(FrameStackObservation(AtariPreprocessing(env), STACK))
        else:
            space = gym.spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
            shrunk: Any = TransformObservation(env, _small_and_grey, space)
            super().__init__(FrameStackObservation(shrunk, STACK))
