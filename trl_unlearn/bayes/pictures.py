"""Pictures of what models predict over two inputs."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from trl_unlearn.bayes.models import Model
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.table import Table, plain_table

CELLS, SIDE, MARGIN = 64, 320, 28
BLUE, ORANGE = (49, 104, 176), (226, 116, 36)
BANDS = 10


def is_planar(model: Model) -> bool:
    kinds = model.frame.encoder.kinds
    return len(kinds) == 2 and not any(kinds.values()) and not model.frame.has_votes


def side_by_side(models: Mapping[str, Model], rows: Table) -> Array:
    """By their titles, on one scale of colours, around `rows`. No row is drawn."""
    spans = {name: _span(column) for name, column in rows.columns.items()}
    (across, (left, right)), (up, (bottom, top)) = spans.items()
    xs, ys = np.meshgrid(np.linspace(left, right, CELLS), np.linspace(top, bottom, CELLS))
    grid = plain_table({across: xs.ravel(), up: ys.ravel()}, np.zeros(xs.size))
    means = [model.predict(grid).mean.numpy() for model in models.values()]
    low, high = min(each.min() for each in means), max(each.max() for each in means)

    canvas = Image.new("RGB", (len(models) * (SIDE + MARGIN) + MARGIN, SIDE + 3 * MARGIN), "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(13)
    for at, (title, mean) in enumerate(zip(models, means, strict=True)):
        if mean.ndim == 1:
            share = (mean - low) / ((high - low) or 1)
            mean = np.stack([1 - share, share], 1)
        canvas.paste(_panel(mean), (start := MARGIN + at * (SIDE + MARGIN), MARGIN))
        draw.text((start + SIDE / 2, MARGIN / 2), title, "black", font, "mm")
    key = f"blue {low:.3g}, orange {high:.3g}" if means[0].ndim == 1 else "a colour for each class"
    caption = (
        f"right: {across!r:.24} {left:g} to {right:g}; up: {up!r:.24} {bottom:g} to {top:g}\n"
        f"{key}, in bands of a tenth"
    )
    draw.multiline_text((MARGIN, SIDE + MARGIN + 8), caption, "black", font)
    return np.asarray(canvas)


def _span(column: Array) -> tuple[float, float]:
    """Rounded, and from the spread, so that an edge is no one's value."""
    known = column[~np.isnan(column)]
    centre, spread = (known.mean(), known.std() or 1.0) if len(known) else (0.0, 1.0)
    digits = -int(np.floor(np.log10(spread / 2)))
    return round(centre - 3 * spread, digits) + 0.0, round(centre + 3 * spread, digits) + 0.0


def _panel(chances: Array) -> Image.Image:
    """The likeliest class's colour, paler where it is less sure."""
    count = chances.shape[1]
    layers = (Image.fromarray(each.reshape(CELLS, CELLS).astype(np.float32)) for each in chances.T)
    smooth = np.stack(
        [np.array(each.resize((SIDE, SIDE), Image.Resampling.BICUBIC)) for each in layers], -1
    )
    hues = (
        ImageColor.getrgb(f"hsl({(215 + 360 * at // count) % 360},60%,45%)") for at in range(count)
    )
    colours = np.array([BLUE, ORANGE] if count == 2 else list(hues))[smooth.argmax(-1)]
    band = (np.floor(smooth.max(-1).clip(0, 0.999) * BANDS) + 1) / BANDS
    strength = ((band - 1 / count) / (1 - 1 / count)).clip(0, 1)[..., None]
    return Image.fromarray((255 + strength * (colours - 255)).astype(np.uint8))
