"""Draws a two-dimensional slice of the grid: value as colour, the greedy action as a mark."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from trl_unlearn.core.interfaces import Array

PANEL_PIXELS = 288
MARGIN = 12
TITLE_HEIGHT = 34
CAPTION_HEIGHT = 66
SMALLEST_MARKED_CELL = 9
COLOUR_STOPS = np.array([[68, 60, 130], [40, 145, 140], [245, 225, 70]])
ARROWS = np.array([[-1, 0], [1, 0], [0, 1], [0, -1]])


def draw_panels(panels: dict[str, Array]) -> NDArray[np.uint8]:
    """Draw each Q, `[x, y, actions]`, under its title, side by side on one colour scale."""
    values = [q.max(-1) for q in panels.values()]
    low, high = float(np.min(values)), float(np.max(values))
    columns, rows = values[0].shape
    cell = PANEL_PIXELS / columns
    height = max(round(cell * rows), MARGIN)
    width = len(panels) * (PANEL_PIXELS + MARGIN) + MARGIN
    image = Image.new("RGB", (width, TITLE_HEIGHT + height + CAPTION_HEIGHT), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(24)

    for index, (title, q) in enumerate(panels.items()):
        left = MARGIN + index * (PANEL_PIXELS + MARGIN)
        pen.text((left, 5), title, "black", font)
        shades = Image.fromarray(colours((values[index].T[::-1] - low) / (high - low or 1)))
        image.paste(
            shades.resize((PANEL_PIXELS, height), Image.Resampling.NEAREST), (left, TITLE_HEIGHT)
        )
        if cell >= SMALLEST_MARKED_CELL:
            for (x, y), action in np.ndenumerate(q.argmax(-1)):
                centre = np.array(
                    [left + (x + 0.5) * cell, TITLE_HEIGHT + height - (y + 0.5) * cell]
                )
                _mark(pen, centre, cell / 4, int(action))

    caption = (
        f"Value at the start: {low:.2f} (purple) to {high:.2f} (yellow)\n"
        "Arrow: greedy move. Ring, dot: along another axis"
    )
    pen.text((MARGIN, TITLE_HEIGHT + height + 6), caption, "black", font)
    return np.asarray(image)


def colours(shares: Array) -> NDArray[np.uint8]:
    positions = np.linspace(0, 1, len(COLOUR_STOPS))
    channels = [np.interp(shares, positions, stops) for stops in COLOUR_STOPS.T]
    return np.stack(channels, -1).astype(np.uint8)


def _mark(pen: ImageDraw.ImageDraw, centre: Array, radius: float, action: int) -> None:
    if action < len(ARROWS):
        ahead = ARROWS[action] * radius
        side = ahead[::-1] * 0.7
        corners = [centre + ahead, centre - ahead + side, centre - ahead - side]
        pen.polygon([tuple(corner) for corner in corners], "white", "black")
    else:
        box = [*(centre - 0.7 * radius), *(centre + 0.7 * radius)]
        pen.ellipse(box, "black" if action % 2 else None, "black", width=2)
