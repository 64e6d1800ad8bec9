"""The commands that use a trained model."""

import os
from pathlib import Path
from typing import Annotated

import typer

from trl_unlearn.api import checks
from trl_unlearn.cli import printing, spooling
from trl_unlearn.cli.options import Device, Json, Run
from trl_unlearn.core.text import printable

ColumnNames = Annotated[
    str | None, typer.Option(metavar="A,B,...", help="The columns of a file without a header.")
]


def evaluate(
    run: Run,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Keys under env, or with --data under data."),
    ] = None,
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="An environment for the agent to play in.")
    ] = None,
    episodes: Annotated[int, typer.Option(help="How many episodes to play.")] = 100,
    seed: Annotated[int, typer.Option(help="Seeds the episodes.")] = 0,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Logged episodes, votes or rows to score the model on."),
    ] = None,
    column_names: ColumnNames = None,
    sample: Annotated[
        bool, typer.Option("--sample", help="A bc or iql agent draws its actions at random.")
    ] = False,
    gif: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record the first episode as a GIF.")
    ] = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Score a run's saved model on new episodes, on logged ones, or on held-out rows."""
    checks.check_evaluation(run, device, episodes, data, gif)
    from trl_unlearn.api import using

    if gif:  # Without a screen, pygame would print errors of its own and carry on.
        for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
            os.environ.setdefault(driver, "dummy")
    result = using.evaluate(
        run,
        *([] if env is None else [{"env.id": env}]),
        *(overrides or ()),
        sample=sample,
        episodes=episodes,
        seed=seed,
        device=device,
        data=data,
        column_names=_names(column_names),
        gif=gif,
    )
    printing.as_json(result) if as_json else printing.evaluation(run, result)
    if gif and not as_json:
        print(printable(f"The first episode is in {gif}"))


def predict(
    run: Run,
    file: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Tables or NPZs, a folder, a glob or a data set."),
    ],
    column_names: ColumnNames = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Print a reward, prediction or action for each row, as CSV."""
    checks.check_run(run, device)
    checks.check_table(file)
    from trl_unlearn.api import using

    chunks = using.predict_in_chunks(run, file, _names(column_names), device)
    (spooling.print_json if as_json else spooling.print_csv)(chunks)


def _names(listed: str | None) -> list[str] | None:
    return None if listed is None else [name.strip() for name in listed.strip("[]").split(",")]


def export(
    run: Run,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="A new folder outside any run; RUN-export if left out."
        ),
    ] = None,
    format: Annotated[
        str, typer.Option(help="pt2 for torch.export, onnx, or adapter for DPO's LoRA weights.")
    ] = "pt2",
    with_personal_data: Annotated[
        bool,
        typer.Option("--with-personal-data", help="Also export a model that holds people's rows."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Export a run's model to a stand-alone folder, with a model card."""
    checks.export_format(format)
    checks.check_run(run)
    from trl_unlearn.api import exporting

    folder = exporting.export(run, out=out, format=format, with_personal_data=with_personal_data)
    if as_json:
        printing.as_json({"folder": str(folder)})
    else:
        card = folder / "README.md"
        print(printable(f"Exported. {card} says how to load it, and what it holds."))
