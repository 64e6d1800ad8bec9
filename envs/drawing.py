"""Renders the built-in tasks: ground shaded by reward, a dot for the agent, and a caption."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from trl_unlearn.core.interfaces import Array
from trl_unlearn.envs.grid_picture import colours

SIDE, MARGIN, CAPTION_HEIGHT, DOT = 288, 12, 22, 8
SMALLEST_RULED_CELL = 12
MOST_IN_ONE_ROW = 12
BARE = (225, 225, 225)


class Drawn(gym.Env[Any, np.int64]):
    """A base class for environments whose `rgb_array` rendering is their `draw` method."""

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 3}  # noqa: RUF012

    def __init__(self, render_mode: str | None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be 'rgb_array' or None, not {render_mode!r}")
        self.render_mode = render_mode

    def draw(self) -> Array:
        raise NotImplementedError

    def render(self) -> Any:
        return self.draw() if self.render_mode else None


def field(
    reward: Callable[[Array, Array], Array], x: float, y: float, caption: str, hurt: bool = False
) -> Array:
    """Draw the unit square, y upwards. `reward` is in [0, 1], or NaN where there is no ground."""
    places = (np.arange(SIDE) + 0.5) / SIDE
    shares = np.broadcast_to(reward(places[None], places[::-1, None]), (SIDE, SIDE))
    return _frame(shares, (x, 1 - y), caption, hurt=hurt)


def cells(rewards: Array, row: int, column: int, caption: str, hurt: bool = False) -> Array:
    """Draw a grid from `rewards`, which is `[rows, columns]` and NaN where there is no cell."""
    low, high = np.nanmin(rewards), np.nanmax(rewards)
    at = (column + 0.5) / rewards.shape[1], (row + 0.5) / rewards.shape[0]
    return _frame((rewards - low) / (high - low or 1), at, caption, hurt)


def states(rewards: Array, state: int, caption: str, hurt: bool = False) -> Array:
    """Draw numbered states as cells, from left to right and top to bottom."""
    count = len(rewards)
    columns = count if count <= MOST_IN_ONE_ROW else math.ceil(math.sqrt(count))
    table = np.pad(rewards.astype(float), (0, -count % columns), constant_values=np.nan)
    return cells(table.reshape(-1, columns), *divmod(state, columns), caption, hurt)


def _frame(shares: Array, at: tuple[float, float], caption: str, hurt: bool) -> Array:
    rows, columns = shares.shape
    height = max(SIDE * rows // columns, 3 * DOT)
    ground = np.where(np.isnan(shares)[..., None], BARE, colours(np.nan_to_num(shares)))
    picture = Image.fromarray(ground.astype(np.uint8))
    image = Image.new("RGB", (SIDE + 2 * MARGIN, height + 2 * MARGIN + CAPTION_HEIGHT), "white")
    image.paste(picture.resize((SIDE, height), Image.Resampling.NEAREST), (MARGIN, MARGIN))
    pen = ImageDraw.Draw(image)
    if SIDE / columns >= SMALLEST_RULED_CELL:
        for x in MARGIN + np.arange(1, columns) * SIDE // columns:
            pen.line([x, MARGIN, x, MARGIN + height], "white")
        for y in MARGIN + np.arange(1, rows) * height // rows:
            pen.line([MARGIN, y, MARGIN + SIDE, y], "white")
    x, y = MARGIN + at[0] * SIDE, MARGIN + at[1] * height
    pen.ellipse([x - DOT, y - DOT, x + DOT, y + DOT], "red" if hurt else "white", "black", width=2)
    pen.text((MARGIN, MARGIN + height + 10), caption, "black", ImageFont.load_default(14))
    return np.array(image)
