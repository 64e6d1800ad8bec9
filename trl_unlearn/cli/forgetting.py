"""The commands that forget users, and that audit a run's guarantee."""

import functools
import sys
from pathlib import Path
from typing import Annotated

import typer

from trl_unlearn.api import checks
from trl_unlearn.cli import printing
from trl_unlearn.cli.options import Json, OtherDevice, Quiet, Run
from trl_unlearn.core.errors import NeedsConsentError
from trl_unlearn.core.text import printable


def forget(
    run: Run,
    users: Annotated[
        list[str] | None, typer.Option("--user", metavar="ID", help="Who to forget. Repeatable.")
    ] = None,
    users_file: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="An id on each line, or a table with a user_id column."),
    ] = None,
    by_row: Annotated[
        bool,
        typer.Option("--by-row", help="Each ID is a row or episode number of a file without ids."),
    ] = False,
    exact_spelling: Annotated[
        bool, typer.Option("--exact-spelling", help="Treat similarly spelt ids as other people's.")
    ] = False,
    reference: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Your ticket or case id, for the receipt.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Save the operator's copy of the receipt: text or .json."
        ),
    ] = None,
    audit: Annotated[
        bool,
        typer.Option("--audit", help="Then audit the run, and put the finding on the receipt."),
    ] = False,
    retrain: Annotated[
        bool, typer.Option("--retrain", help="Allow retraining the run, if that is needed.")
    ] = False,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Also retrain the runs built from this one.")
    ] = False,
    rows: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="For a Bayesian run: the rows to erase. It can replace --user."
        ),
    ] = None,
    method: Annotated[
        str,
        typer.Option(
            help="For a Bayesian run: repair, retrain, subtract, sites, eubo or reverse_kl."
        ),
    ] = "auto",
    threshold: Annotated[
        float | None, typer.Option("--lambda", help="For eubo and reverse_kl. Chosen if left out.")
    ] = None,
    device: OtherDevice = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Make a run, or a whole sweep, forget these people as if it had never had their data."""
    checks.check_runs(run, device=device)
    from trl_unlearn.api import forgetting

    request = functools.partial(
        forgetting.forget,
        run,
        users or [],
        users_file=users_file,
        by_row=by_row,
        exact_spelling=exact_spelling,
        reference=reference,
        out=out,
        audit=audit,
        rebuild=rebuild,
        rows=rows,
        method=method,
        threshold=threshold,
        device=device,
        progress=not quiet,
    )
    try:
        receipt = request(retrain=retrain)
    except NeedsConsentError as error:
        question = f"{printable(error.offer)}. Go on?"
        if as_json or not sys.stdin.isatty() or not typer.confirm(question, err=True):
            raise
        receipt = request(retrain=True)
    (printing.as_json if as_json else printing.receipt)(receipt)
    receipts = receipt["runs"].values() if "failed" in receipt else [receipt]
    is_refuted = audit and any(
        (each.get("audit") or {}).get("passed") is False for each in receipts
    )
    is_behind = rebuild and any(each["out_of_date"] for each in receipts)
    if receipt.get("failed") or is_refuted or is_behind:
        raise typer.Exit(1)


def audit(
    run: Run,
    trials: Annotated[
        int | None, typer.Option(help="How many canaries, or people in the membership test.")
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A Bayesian run's training file, as it was."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Test a privacy claim, or a run that forgets against retraining. Exits with 1 if it fails."""
    checks.check_run(run)
    from trl_unlearn.api import auditing

    result = auditing.audit(run, trials=trials, data=data)
    printing.as_json(result) if as_json else printing.audit(run, result)
    if result["refuted"]:
        raise typer.Exit(1)
