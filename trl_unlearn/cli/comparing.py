"""The command that compares runs."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.cells import cell_len

from trl_unlearn.api import checks
from trl_unlearn.cli import printing
from trl_unlearn.cli.options import Json
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.text import printable


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Run or sweep folders.")],
    metric: Annotated[
        str | None,
        typer.Option(metavar="TAG", help="The evaluation's return, accuracy or RMSE if left out."),
    ] = None,
    step: Annotated[int | None, typer.Option(help="Read no run past this step.")] = None,
    separate: Annotated[
        bool, typer.Option("--separate", help="Do not pool runs that differ only in seed.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="A folder for the plot, CSV and JSON, or one file such as a.png."
        ),
    ] = None,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the table as CSV.")] = False,
) -> None:
    """Compare runs over their seeds, with intervals and a plot."""
    if as_json and as_csv:
        raise UserError("choose --json or --csv; --out FOLDER writes both")
    checks.check_runs(*runs)
    from trl_unlearn.api.comparing import command as comparing
    from trl_unlearn.api.comparing import output

    result = comparing.compare(runs, metric=metric, step=step, separate=separate, out=out)
    if as_json:
        printing.as_json(result)
        return
    print(output.table_csv(result) if as_csv else _table(result), end="")
    for note in result["notes"]:
        print(printable(note), file=sys.stderr if as_csv else sys.stdout)
    if not as_csv:
        files = ", ".join(result["files"])
        print(printable(f"Wrote {files}") if files else "For the plot, add --out FOLDER.")


def _table(result: Mapping[str, Any]) -> str:
    lines = [["run", "seeds", "step", "IQM", f"{result['confidence']:.0%} interval"]]
    for row in result["rows"]:
        step, iqm, interval = "-", "-", "-"
        if row["seeds"]:
            step, iqm = f"{row['step']:,}", _figure(row["iqm"])
        if row["low"] is not None:
            interval = f"{_figure(row['low'])} to {_figure(row['high'])}"
        lines.append([printable(row["name"]), str(len(row["seeds"])), step, iqm, interval])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    text = f"{printable(result['metric'])}, as the interquartile mean (IQM) over seeds\n"
    for name, *cells in lines:
        padded = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        text += "  ".join([name + " " * (widths[0] - cell_len(name)), *padded]) + "\n"
    return text


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
