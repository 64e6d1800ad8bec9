"""Draws a comparison: the curves with their bands and, beside them, the last figures."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from trl_unlearn.core.text import printable

logger = logging.getLogger(__name__)

Row = Mapping[str, Any]

# Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
DASHES = ("-", "--", ":")
MAX_ROWS, MAX_NAME = len(COLOURS) * len(DASHES), 44


def draw(result: Mapping[str, Any]) -> Figure:
    rows = [row for row in result["rows"] if row["seeds"]]
    if len(rows) > MAX_ROWS:
        logger.warning("the plot has only the first %d of the %d rows", MAX_ROWS, len(rows))
        rows = rows[:MAX_ROWS]
    labels = [_label(row) for row in rows]
    width = 9 + 0.075 * max(len(line) for label in labels for line in label.split("\n"))
    figure = Figure((width, max(3.8, 1.2 + 0.42 * len(rows))), dpi=150, layout="constrained")
    curves, finals = figure.subplots(1, 2, width_ratios=(2, 1))
    for at, row in enumerate(rows):
        colour, dashes = COLOURS[at % len(COLOURS)], DASHES[at // len(COLOURS)]
        _curve(curves, row["curve"], colour, dashes)
        _final(finals, row, at, colour, dashes)

    metric = printable(result["metric"])
    has_bands = any(row["low"] is not None for row in rows)
    interval = f", with {result['confidence']:.0%} bootstrap intervals" * has_bands
    curves.set_title(f"Interquartile mean over seeds{interval}", loc="left", fontsize=10)
    curves.set_xlabel(result["unit"])
    curves.set_ylabel(metric, parse_math=False)
    curves.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if max(row["step"] for row in rows) >= 10_000:
        curves.xaxis.set_major_formatter(EngFormatter(sep=""))
    curves.set_xlim(left=0)
    curves.grid(alpha=0.25)
    finals.set_title("At the last step; a dot for each seed", loc="left", fontsize=10)
    finals.set_xlabel(metric, parse_math=False)
    _name_rows(finals, labels)
    for axes in (curves, finals):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def save(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure.savefig(path)
    if any("missing from" in str(each.message) for each in caught):  # One for each character.
        logger.warning("the plot's font lacks some characters: set font.family in a matplotlibrc")


def _label(row: Row) -> str:
    name, count = printable(row["name"]), len(row["seeds"])
    if len(name) > 2 * MAX_NAME:
        name = f"{name[: MAX_NAME - 1]}…{name[-MAX_NAME:]}"
    name = f"{name[:MAX_NAME]}\n{name[MAX_NAME:]}" if len(name) > MAX_NAME else name
    seeds = f"{count} seed{'s' * (count > 1)}{', unfinished' * (not row['finished'])}"
    return f"{name} ({seeds})" if "\n" in name else f"{name}\n{seeds}"


def _curve(axes: Axes, curve: Row, colour: str, dashes: str) -> None:
    steps = curve["step"]
    marker = "o" if len(steps) < 4 else ""  # A single point has no line.
    axes.plot(steps, curve["iqm"], color=colour, linestyle=dashes, marker=marker, linewidth=1.8)
    if curve["low"][0] is not None:
        edge = 4 * (len(steps) == 1)
        axes.fill_between(steps, curve["low"], curve["high"], color=colour, alpha=0.18, lw=edge)


def _final(axes: Axes, row: Row, at: int, colour: str, dashes: str) -> None:
    if row["low"] is not None:
        axes.barh(at, row["high"] - row["low"], 0.44, row["low"], color=colour, alpha=0.3)
    mark = [row["iqm"]] * 2, [at - 0.22, at + 0.22]
    axes.plot(*mark, color=colour, linestyle=dashes, linewidth=2.2, solid_capstyle="butt")
    values = [seed["value"] for seed in row["seeds"]]
    axes.plot(values, [at] * len(values), "o", color=colour, markersize=3, alpha=0.7)


def _name_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Label the rows in their curves' colours, so that the labels serve as the legend."""
    axes.set_yticks(range(len(labels)), labels, parse_math=False, usetex=False, fontsize=9)
    for at, label in enumerate(axes.get_yticklabels()):
        label.set_color(COLOURS[at % len(COLOURS)])
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.use_sticky_edges = False
    axes.margins(x=0.08)
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.grid(axis="x", alpha=0.25)
