"""The progress bar."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.table import Column

SHOWN = {
    "train/return": "return",
    "eval/return": "eval",
    "eval/accuracy": "accuracy",
    "eval/rmse": "rmse",
    "train/elbo": "elbo",
    "privacy/epsilon": "epsilon",
    "mentor/query_rate": "asks",
    "safety/catastrophes": "catastrophes",
}


@contextmanager
def progress_bar(
    label: str, first_step: int, steps: int, shown: bool
) -> Iterator[Callable[[int, Mapping[str, float] | None], None]]:
    """Yield a function to call with the step, and with the metrics when there are new ones."""
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=None),
        bars.MofNCompleteColumn(table_column=Column(no_wrap=True)),
        bars.TimeRemainingColumn(elapsed_when_finished=True, table_column=Column(no_wrap=True)),
        bars.TextColumn("{task.fields[returns]}", markup=False, table_column=Column()),  # Wraps.
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not shown,
    )
    task = display.add_task(label, total=steps, completed=first_step, returns="")

    def show(step: int, metrics: Mapping[str, float] | None) -> None:
        display.update(task, completed=step)
        if metrics is not None:
            found = (f"{name} {metrics[tag]:.4g}" for tag, name in SHOWN.items() if tag in metrics)
            display.update(task, returns="  ".join(found))

    with display:
        yield show
