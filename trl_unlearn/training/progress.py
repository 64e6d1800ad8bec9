"""The progress bar, and the lines that stand in for it in a redirected log."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich import progress as bars
from rich.console import Console
from rich.table import Column

SHOWN = {
    "pretrain/return": "return",
    "pretrain/loss": "loss",
    "train/return": "return",
    "eval/return": "eval",
    "eval/estimated_return": "estimate",
    "eval/accuracy": "accuracy",
    "eval/rmse": "rmse",
    "train/elbo": "elbo",
    "privacy/epsilon": "epsilon",
    "mentor/query_rate": "asks",
    "safety/catastrophes": "catastrophes",
}
# A log gets a line for each tenth of the run, but within these seconds of the one before.
SOONEST, LATEST = 2.0, 30.0


class ProgressLines:
    """Prints a line of progress now and then, for a stream on which a bar cannot be redrawn."""

    def __init__(self, label: str, first_step: int, steps: int) -> None:
        self._label, self._first_step, self._steps = label, first_step, steps
        self._started = self._printed_at = time.monotonic()
        self._printed_step = first_step

    def update(self, step: int, figures: str) -> None:
        now, steps = time.monotonic(), self._steps
        is_a_tenth_on = 10 * (step - self._printed_step) >= steps
        if step >= steps or now - self._printed_at < (SOONEST if is_a_tenth_on else LATEST):
            return
        self._printed_at, self._printed_step = now, step
        line = f"{self._label} {step}/{steps} ({step / steps:.0%})"
        if done := step - self._first_step:
            left = (now - self._started) * (steps - step) / done
            line += f"  {timedelta(seconds=round(min(left, 1e9)))} left"
        print(f"{line}  {figures}".rstrip(), file=sys.stderr, flush=True)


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
    is_redrawn = display.console.is_interactive or display.console.is_jupyter
    lines = ProgressLines(label, first_step, steps) if shown and not is_redrawn else None

    def show(step: int, metrics: Mapping[str, float] | None) -> None:
        display.update(task, completed=step)
        if metrics is not None:
            found = (f"{name} {metrics[tag]:.4g}" for tag, name in SHOWN.items() if tag in metrics)
            display.update(task, returns="  ".join(found))
        if lines:
            lines.update(step, display.tasks[0].fields["returns"])

    with display if shown else nullcontext():  # Rich 13 ends even a hidden bar with a new line.
        yield show
