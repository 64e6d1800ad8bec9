"""The commands that train."""

import os
from pathlib import Path
from typing import Annotated

import typer

from trl_unlearn.api import checks, listing
from trl_unlearn.cli import printing
from trl_unlearn.cli.options import Json, OtherDevice, Quiet, Run
from trl_unlearn.configs.loading import (
    find_config,
    load_config,
    parse_override,
    to_yaml,
    with_every_key,
)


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

    run = training.train(
        config, overrides or [], out=out, progress=not quiet, distributed=_is_under_torchrun()
    )
    _report(run, as_json)


def resume(
    run: Run,
    steps: Annotated[
        int | None, typer.Option(help="Train on to this step, if the run's schedules allow.")
    ] = None,
    device: OtherDevice = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Continue a run from its last checkpoint."""
    checks.check_run(run, device)
    from trl_unlearn.api import training

    run = training.resume(
        run, steps=steps, device=device, progress=not quiet, distributed=_is_under_torchrun()
    )
    _report(run, as_json)


def add(
    run: Run,
    file: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Logged episodes, with user ids.")
    ],
    steps: Annotated[
        int | None, typer.Option(help="How much further to train. Half the first run if left out.")
    ] = None,
    allow_repeats: Annotated[
        bool, typer.Option("--allow-repeats", help="Accept duplicates of earlier episodes.")
    ] = False,
    lost_rewards: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Rewards that mark a lost one, as in '[-9999]' or '[]'."),
    ] = None,
    device: OtherDevice = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Give a logged run a new batch of episodes, and train on."""
    checks.check_run(run, device)
    checks.check_table(file)
    from trl_unlearn.api import adding

    lost = None if lost_rewards is None else parse_override(f"--lost-rewards={lost_rewards}")[1]
    run = adding.add(
        run,
        file,
        steps=steps,
        allow_repeats=allow_repeats,
        lost_rewards=lost,
        device=device,
        progress=not quiet,
    )
    printing.run(run, as_json)


def recipe(
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="runs/recipe-TIME if left out.")
    ] = None,
    people: Annotated[int, typer.Option(help="How many voters, with ten votes each.")] = 5_000,
    epsilon: Annotated[float, typer.Option(help="The privacy budget of each voter.")] = 2.0,
    steps: Annotated[int | None, typer.Option(help="Each agent's training steps.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the votes and the agents.")] = 0,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Run the chain from private votes to an agent and a deletion."""
    from trl_unlearn.api import recipes

    result = recipes.recipe(
        out=out, people=people, epsilon=epsilon, steps=steps, seed=seed, progress=not quiet
    )
    (printing.as_json if as_json else printing.recipe)(result)


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def _report(run: Path, as_json: bool) -> None:
    if not _is_under_torchrun() or os.environ["RANK"] == "0":
        printing.run(run, as_json)


def sweep(
    config: Annotated[
        str,
        typer.Argument(metavar="CONFIG", help="A YAML file, a bundled name, or a stopped sweep."),
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Applied to every run.")
    ] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=[A,B]", help="Values to try. Give it once for each key."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="runs/CONFIG-TIME if left out.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(help="Runs at a time. As many as there are cores if left out.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="The address of a Ray cluster that shares this folder.")
    ] = None,
    spread_shards: Annotated[
        bool, typer.Option("--spread-shards", help="Share each sharded run among the workers.")
    ] = False,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Train a run for each point of a grid, several at once. Exits with 1 if any fails."""
    if not Path(config).expanduser().is_dir():
        find_config(config)
        for each in overrides or []:  # Only a point of the grid makes a whole config.
            parse_override(each)
    from trl_unlearn.api.sweeping import command as sweeping

    result = sweeping.sweep(
        config,
        overrides or [],
        grid=grid or [],
        out=out,
        workers=workers,
        address=address,
        spread_shards=spread_shards,
        progress=not quiet,
    )
    (printing.as_json if as_json else printing.sweep)(result)
    if any(run["error"] for run in result["runs"]):
        raise typer.Exit(1)


def configs(
    name: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="Print this one with every key.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the bundled configs, or print one."""
    if name is not None:
        values = with_every_key(name)
        printing.as_json(values) if as_json else print(to_yaml(values).rstrip())
    elif as_json:
        printing.as_json(listing.configs())
    else:
        printing.table(listing.configs())
