"""Draws where an agent asked: once coloured by when, and once by the answer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from trl_unlearn.core.interfaces import Array

# TensorBoard's card shows a picture at about half this size, so the text is large.
SIDE, MARGIN, TITLE_HEIGHT, CAPTION_HEIGHT, DOT, TEXT_SIZE = 300, 12, 34, 66, 4, 24
EARLY, LATE, PAPER, INK = np.array([[90, 150, 230], [200, 20, 20], [244, 244, 244], [0, 0, 0]])
ANSWERS = np.array([[0, 114, 178], [230, 159, 0], [0, 158, 115], [204, 121, 167], [60, 60, 60]])


def draw_map(
    axes: Sequence[int], now: int, observations: Array, steps: Array, actions: Array
) -> NDArray[np.uint8]:
    """Plot the answers against two entries of the observation, or one entry against the step."""
    across, up = (at % observations.shape[1] for at in axes)
    places = {"step": steps} if across == up else {f"obs_{across}": observations[:, across]}
    places[f"obs_{up}"] = observations[:, up]
    # A title is its panel's key: each word is written in the colour that it stands for.
    when = [("Asked at", INK), ("0", EARLY), ("to", INK), (f"{now:,}", LATE)]
    panels = [
        (when, EARLY + (LATE - EARLY) * steps[:, None] // now),
        _by_answer(actions),
    ]
    size = 2 * (SIDE + MARGIN) + MARGIN, TITLE_HEIGHT + SIDE + CAPTION_HEIGHT
    image, font = Image.new("RGB", size, "white"), ImageFont.load_default(TEXT_SIZE)
    pen = ImageDraw.Draw(image)
    x, y = (_pixels(values.astype(float)) for values in places.values())
    for index, (title, own) in enumerate(panels):
        panel, left = np.tile(PAPER, (SIDE, SIDE, 1)), MARGIN + index * (SIDE + MARGIN)
        down, right = np.indices((DOT, DOT)).reshape(2, -1)
        panel[SIDE - DOT - y[:, None] + down, x[:, None] + right] = own[:, None]
        image.paste(Image.fromarray(panel.astype(np.uint8)), (left, TITLE_HEIGHT))
        for word, colour in title:
            pen.text((left, 2), word, tuple(colour.tolist()), font)
            left += round(pen.textlength(word + " ", font))
    caption = "\n".join(
        f"{way}: {name}, from {values.min():.4g} to {values.max():.4g}"
        for way, (name, values) in zip(("Across", "Up"), places.items(), strict=True)
    )
    pen.text((MARGIN, TITLE_HEIGHT + SIDE + 3), caption, "black", font)
    return np.asarray(image)


def _by_answer(actions: Array) -> tuple[list[tuple[str, Array]], Array]:
    """Return the title and each answer's colour. A continuous one is shaded by its first entry."""
    if actions.ndim > 1:
        first, (low, high) = actions[:, 0].astype(float), ANSWERS[:2]
        ends = [(f"{first.min():.3g}", low), ("to", INK), (f"{first.max():.3g}", high)]
        return [("action_0", INK), *ends], low + (high - low) * _shares(first)[:, None]
    answers = np.unique(actions).tolist()
    has_own_colours = len({each % len(ANSWERS) for each in answers}) == len(answers)
    key = [(str(each), ANSWERS[each % len(ANSWERS)]) for each in answers if has_own_colours]
    return [("Answers", INK), *key], ANSWERS[actions % len(ANSWERS)]


def _shares(values: Array) -> Array:
    span = np.ptp(values)
    shares: Array = (values - values.min()) / span if span else values * 0 + 0.5
    return shares


def _pixels(values: Array) -> Array:
    pixels: Array = (_shares(values) * (SIDE - DOT)).astype(int)
    return pixels
