"""Pictures of what models predict over two inputs."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from trl_unlearn.bayes.models import Model
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.table import Table, plain_table
from trl_unlearn.ops.scaling import centre_and_spread

CELLS = 64
# TensorBoard's card shows a picture at about 345 by 200, so this is twice that, with large text.
WIDTH, HEIGHT, SIDE, GAP, LINE, TEXT_SIZE = 690, 400, 272, 10, 30, 24
BLACK, BLUE, ORANGE = (0, 0, 0), (49, 104, 176), (226, 116, 36)
BANDS, MOST_NAMED = 10, 6

Colour = tuple[int, ...]


def is_planar(model: Model) -> bool:
    kinds = model.frame.encoder.kinds
    return len(kinds) == 2 and not any(kinds.values()) and not model.frame.has_votes


def side_by_side(models: Mapping[str, Model], rows: Table) -> Array:
    """Draw a titled panel for each model, on one colour scale, around `rows`. No row is drawn."""
    spans = {name: _span(column) for name, column in rows.columns.items()}
    (across, (left, right)), (up, (bottom, top)) = spans.items()
    xs, ys = np.meshgrid(np.linspace(left, right, CELLS), np.linspace(top, bottom, CELLS))
    grid = plain_table({across: xs.ravel(), up: ys.ravel()}, np.zeros(xs.size))
    means = [model.predict(grid).mean.numpy() for model in models.values()]
    low, high = min(each.min() for each in means), max(each.max() for each in means)

    side = min(SIDE, (WIDTH - GAP) // len(models) - GAP)
    canvas = Image.new("RGB", (WIDTH, HEIGHT - SIDE + side), "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(TEXT_SIZE)
    for at, (title, mean) in enumerate(zip(models, means, strict=True)):
        if mean.ndim == 1:
            share = (mean - low) / ((high - low) or 1)
            mean = np.stack([1 - share, share], 1)
        canvas.paste(_panel(mean, side), (start := GAP + at * (side + GAP), LINE + 2))
        draw.text((start, 0), title, "black", font)
    lines: tuple[list[tuple[str, Colour]], ...] = (
        [(f"Across: {across!r:.24}, {left:g} to {right:g}", BLACK)],
        [(f"Up: {up!r:.24}, {bottom:g} to {top:g}", BLACK)],
        _key(list(models.values()), low, high),
    )
    for at, words in enumerate(lines):
        x = float(GAP)
        for text, colour in words:
            draw.text((x, side + 4 + (at + 1) * LINE), text, colour, font)
            x += draw.textlength(text + "  ", font)
    return np.asarray(canvas)


def _key(models: Sequence[Model], low: float, high: float) -> list[tuple[str, Colour]]:
    """Return the legend's words, each with its colour."""
    classes, *others = (list(model.frame.encoder.classes) for model in models)
    if not classes:
        return [("Mean:", BLACK), (f"{low:.3g}", BLUE), ("to", BLACK), (f"{high:.3g}", ORANGE)]
    if len(classes) > MOST_NAMED or any(each != classes for each in others):
        return [("A colour for each class, paler where less sure", BLACK)]
    names = (f"{name!s:.{36 // len(classes)}}" for name in classes)
    return [("Likeliest:", BLACK), *zip(names, _colours(len(classes)), strict=True)]


def _colours(count: int) -> list[Colour]:
    hues = (f"hsl({(215 + 360 * at // count) % 360},60%,45%)" for at in range(count))
    return [BLUE, ORANGE] if count == 2 else [ImageColor.getrgb(hue) for hue in hues]


def _span(column: Array) -> tuple[float, float]:
    """Return an axis's limits, rounded and from the spread, so that neither is anyone's value."""
    known = column[~np.isnan(column)]
    centre, spread = centre_and_spread(known) if len(known) else (0.0, 0.0)
    spread = spread or 1.0
    digits = -int(np.floor(np.log10(spread / 2)))
    return round(centre - 3 * spread, digits) + 0.0, round(centre + 3 * spread, digits) + 0.0


def _panel(chances: Array, side: int) -> Image.Image:
    """Draw the likeliest class's colour, paler where it is less sure."""
    count = chances.shape[1]
    layers = (Image.fromarray(each.reshape(CELLS, CELLS).astype(np.float32)) for each in chances.T)
    smooth = np.stack(
        [np.array(each.resize((side, side), Image.Resampling.BICUBIC)) for each in layers], -1
    )
    colours = np.array(_colours(count))[smooth.argmax(-1)]
    band = (np.floor(smooth.max(-1).clip(0, 0.999) * BANDS) + 1) / BANDS
    strength = ((band - 1 / count) / (1 - 1 / count)).clip(0, 1)[..., None]
    return Image.fromarray((255 + strength * (colours - 255)).astype(np.uint8))
