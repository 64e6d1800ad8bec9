"""The command line. It imports torch only inside the commands that need it."""

import json
import logging
import shlex
import signal
import sys
from pathlib import Path
from types import FrameType
from typing import Annotated, NoReturn

import typer

from trl_unlearn.api import listing
from trl_unlearn.configs.loading import load_config, to_yaml
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.version import VERSION
from trl_unlearn.training.run_folder import RunFolder

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress bar.")]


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


@app.command()
def train(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a bundled name.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as steps=1000 or seeds=[0,1,2]."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="A new folder; runs/CONFIG-TIME if left out.")
    ] = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Train a new run."""
    load_config(config, overrides or [])  # A typo is reported without the wait for torch.
    from trl_unlearn.api import training

    _report(training.train(config, overrides or [], out=out, progress=not quiet), as_json)


@app.command()
def resume(
    run: Run,
    device: Annotated[str | None, typer.Option(help="In place of the config's device.")] = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Continue a run from its last checkpoint."""
    from trl_unlearn.api import training

    _report(training.resume(run, device=device, progress=not quiet), as_json)


@app.command("eval")
def evaluate(
    run: Run,
    episodes: Annotated[int, typer.Option(help="How many to play.")] = 100,
    seed: Annotated[int, typer.Option(help="Chooses the episodes.")] = 0,
    device: Annotated[str, typer.Option(help="Where the network runs.")] = "cpu",
    as_json: Json = False,
) -> None:
    """Score a run's shipped model on new episodes."""
    from trl_unlearn.api import evaluating

    result = evaluating.evaluate(run, episodes=episodes, seed=seed, device=device)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    for each in result["runs"]:
        print(
            f"seed {each['seed']}: return {each['return']:.4g} over {episodes} episodes "
            f"(standard deviation {each['return_std']:.3g}, length {each['episode_length']:.4g})"
        )
    if len(result["runs"]) > 1:
        print(f"mean return {result['return']:.4g}")


@app.command()
def configs(
    name: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="Print this one with every key.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the bundled configs, or print one."""
    if name is not None:
        config = load_config(name)
        print(config.model_dump_json(indent=2) if as_json else to_yaml(config).rstrip())
    elif as_json:
        print(json.dumps(listing.configs(), indent=2))
    else:
        _print_table(listing.configs())


def _report(run: Path, as_json: bool) -> None:
    summary = RunFolder(run).read_summary()
    if as_json:
        print(json.dumps({"run": str(run)} | summary, indent=2))
        return
    seeds = f", mean of {len(summary['seeds'])} seeds" if "seeds" in summary else ""
    print(
        f"{_printable(str(run))}: step {summary['step']:,} of {summary['steps']:,} "
        f"on {summary['device']}{seeds}"
    )
    _print_table({f"  {tag}": f"{value:.4g}" for tag, value in summary["metrics"].items()})
    if summary.get("model_step", summary["step"]) != summary["step"]:
        print(f"The model has the best evaluated weights, from step {summary['model_step']:,}.")
    print(f"Curves: tensorboard --logdir {_printable(shlex.quote(str(run)))}")


def _print_table(rows: dict[str, str]) -> None:
    width = max(map(len, rows), default=0)
    for name, value in rows.items():
        print(_printable(f"{name:<{width}}  {value}"))


def _printable(text: str) -> str:
    """One line, in which a user's text cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _exit(status: int, message: str) -> NoReturn:
    print(_printable(" ".join(message.split())), file=sys.stderr)
    sys.exit(status)


class _Interrupted(BaseException):
    """Not a KeyboardInterrupt, which typer would turn into an exit without a word."""

    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, _frame: FrameType | None) -> None:
    raise _Interrupted(number)


def main() -> None:
    logging.basicConfig(format="warning: %(message)s")
    # For `env.id=my_module:...`. At the end, so that no file here shadows an installed package.
    sys.path.append(str(Path.cwd()))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        app(prog_name="trl-unlearn")
    except UserError as error:
        _exit(2, f"error: {error}")
    except RunError as error:
        _exit(1, f"error: {error}")
    except _Interrupted as interrupt:
        _exit(128 + interrupt.number, "; ".join(["stopped", *getattr(interrupt, "__notes__", [])]))
