"""The command line. It imports torch only inside the commands that need it."""

import logging
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Annotated, NoReturn

import typer

from trl_unlearn.cli import checking, comparing, forgetting, training, using
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.text import printable
from trl_unlearn.core.version import VERSION

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(VERSION)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Train agents that learn from people. Start with: trl-unlearn train rwt_dqn_grid"""


COMMANDS: dict[str, Callable[..., None]] = {
    "train": training.train,
    "resume": training.resume,
    "add": training.add,
    "sweep": training.sweep,
    "eval": using.evaluate,
    "compare": comparing.compare,
    "predict": using.predict,
    "export": using.export,
    "forget": forgetting.forget,
    "audit": forgetting.audit,
    "check": checking.check,
    "recipe": training.recipe,
    "configs": training.configs,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


def _exit(status: int, message: str) -> NoReturn:
    print(printable(" ".join(message.split())), file=sys.stderr)
    sys.exit(status)


class _Interrupted(BaseException):
    """Raised on a signal, in place of a KeyboardInterrupt, on which typer would exit silently."""

    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, _frame: FrameType | None) -> None:
    raise _Interrupted(number)


def main() -> None:
    logging.basicConfig(format="warning: %(message)s")
    # Finds `env.id=my_module:...`. It goes last, so that no local file shadows a package.
    sys.path.append(str(Path.cwd()))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        app(prog_name="trl-unlearn")
    except UserError as error:
        _exit(2, f"error: {error}")
    except (OSError, RunError) as error:
        _exit(1, f"error: {error}")
    except _Interrupted as interrupt:
        _exit(128 + interrupt.number, "; ".join(["stopped", *getattr(interrupt, "__notes__", [])]))
