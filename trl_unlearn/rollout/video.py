"""Records an episode as a GIF."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.files import replacing

logger = logging.getLogger(__name__)

MAX_STEPS = 500
MAX_SIDE = 480
# Browsers slow down a GIF that is any faster.
MAX_FPS = 50
USUAL_FPS = 10
LAST_FRAME_MS = 1000
NEEDS_OPENGL = (
    "MuJoCo renders with OpenGL, which needs a display, or else EGL (MUJOCO_GL=egl) or OSMesa "
    "(MUJOCO_GL=osmesa) installed."
)


def frame_of(env: gym.Env[Any, Any]) -> Image.Image:
    """Render a small frame with a palette, so that an episode takes 120 MB at most."""
    pixels = np.asarray(env.render())
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (3, 4):
        raise ValueError(
            f"render gave {pixels.dtype} {list(pixels.shape)}, and not uint8 [height, width, 3]"
        )
    image = Image.fromarray(pixels[..., :3])
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    return image.quantize(method=Image.Quantize.FASTOCTREE)


def require_frames(env: gym.Env[Any, Any]) -> None:
    """Reset the environment and render one frame, or raise a `UserError` that says why not."""
    is_mujoco = hasattr(env.unwrapped, "mujoco_renderer")
    with _choosing_opengl() if is_mujoco else nullcontext():
        try:
            env.reset(seed=0)
            frame_of(env)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            if is_mujoco:
                cause = f"{NEEDS_OPENGL} It failed with {cause}"
                # Frees the half-made renderer while its complaints are silenced.
                traceback.clear_frames(error.__traceback__)
            raise UserError(f"env cannot be recorded: {cause}") from error


@contextmanager
def _choosing_opengl() -> Iterator[None]:
    """Have MuJoCo use EGL where there is no display, and silence a renderer that cannot start.

    Gymnasium picks the backend at the first frame, and would take GLFW even without a display.
    """
    has_display = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
    uses_egl = sys.platform == "linux" and not has_display and "MUJOCO_GL" not in os.environ
    if uses_egl:
        os.environ["MUJOCO_GL"] = "egl"
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sys.unraisablehook = hook
        if uses_egl:
            del os.environ["MUJOCO_GL"]


class Filmed(gym.Wrapper[Any, Any, Any, Any]):
    """A wrapper that keeps the frames of its first episode, up to `MAX_STEPS`."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._frames: list[Image.Image] = []
        self._is_recording = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        self._is_recording = not self._frames
        self._record()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if self._is_recording and len(self._frames) > MAX_STEPS:
            self._is_recording = False
            logger.warning("the GIF shows the episode's first %d steps", MAX_STEPS)
        self._record()
        return result

    def _record(self) -> None:
        if self._is_recording:
            try:
                self._frames.append(frame_of(self.env))
            except Exception as error:
                raise RunError(f"env fails to render: {type(error).__name__}: {error}") from error

    def save(self, path: Path) -> None:
        first, *rest = self._frames
        fps = np.clip(self.metadata.get("render_fps") or USUAL_FPS, 1, MAX_FPS)
        durations = [round(1000 / fps)] * len(rest) + [LAST_FRAME_MS]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as staged:
                first.save(
                    staged,
                    "GIF",
                    save_all=True,
                    append_images=[each.resize(first.size) for each in rest],
                    duration=durations,
                    loop=0,
                )
        except OSError as error:
            raise RunError(f"cannot write {path}: {error.strerror or error}") from error
