"""Writes a comparison as CSV, JSON or a plot."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.files import replacing, write_text
from trl_unlearn.core.text import csv_text
from trl_unlearn.store.run_folder import enclosing

PICTURES = (".png", ".svg", ".pdf")
# How a comparison's files begin, so that no other file is overwritten.
STARTS = {".csv": b"name,method,metric,", ".json": b'{\n  "metric":'}
IN_A_FOLDER = ("compare.png", "compare.csv", "compare.json")


def plan(out: Path) -> list[Path]:
    """Return the files to write for `out`, which is a folder or one file."""
    if runs := [each.path for each in enclosing(out) if each.is_run]:
        raise UserError(
            f"{out} is inside the run {runs[0]}, where `forget` would not reach it: choose another"
        )
    if out.is_file() and (start := STARTS.get(out.suffix.lower())):
        with out.open("rb") as file:
            if file.read(len(start)) not in (start, b""):
                raise UserError(f"{out} exists and is not a comparison: choose another name")
    if out.suffix.lower() in (*PICTURES, ".csv", ".json") and not out.is_dir():
        return [out]
    if out.is_file() or out.suffix.lower() in (".jpg", ".jpeg", ".html", ".txt", ".xlsx"):
        raise UserError(f"{out} should be a folder, or end in {', '.join(PICTURES)}, .csv or .json")
    return [out / name for name in IN_A_FOLDER]


def table_csv(result: Mapping[str, Any]) -> str:
    rows = [
        row | {"metric": result["metric"], "seeds": len(row["seeds"])} for row in result["rows"]
    ]
    keys = ("name", "method", "metric", "seeds", "step", "finished", "iqm", "low", "high")
    return csv_text({key: ["" if row[key] is None else row[key] for row in rows] for key in keys})


def write(result: Mapping[str, Any], files: Sequence[Path]) -> None:
    for path in files:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix.lower() == ".json":
                write_text(path, json.dumps(result, indent=2) + "\n")
            elif path.suffix.lower() == ".csv":
                write_text(path, table_csv(result))
            else:
                from trl_unlearn.api.comparing import plotting  # matplotlib is slow to import.

                with replacing(path) as staged:
                    plotting.save(plotting.draw(result), staged)
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror or error}") from error
