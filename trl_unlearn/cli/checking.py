"""The `check` command."""

from collections.abc import Mapping
from typing import Any

import typer

from trl_unlearn.cli import printing
from trl_unlearn.cli.options import Device, Json


def _line(found: Mapping[str, Any]) -> None:
    times = found["seconds"] and f"{found['seconds']:5.1f} s, CPU {found['cpu_seconds']:4.1f} s"
    outcome = "FAILED" if found["outcome"] == "failed" else found["outcome"]
    printing.lines([f"{outcome:8}{found['name']:27}{times or '':21}{found['detail']}"])


def check(device: Device = "auto", as_json: Json = False) -> None:
    """Train each method briefly on your GPU against the CPU. Exits with 1 if one fails."""
    from trl_unlearn.api import checking

    result = checking.check(device, None if as_json else _line)
    if as_json:
        printing.as_json(result)
    else:
        alone = ", so it was compared with itself" * (result["device"] == "cpu")
        verdict = "All passed" if result["passed"] else "Some FAILED"
        printing.lines([f"{verdict} on {result['device']}{alone}."])
    if not result["passed"]:
        raise typer.Exit(1)
