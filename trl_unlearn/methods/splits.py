"""What the methods that learn from a training file and a held-out one share."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.store.run_folder import RunFolder


def file_keys(config: RunConfig) -> dict[str, str]:
    """Return the config's key for each split that the run has. Generated data has both."""
    has_test = config.value_of("data.test_path") or not config.value_of("data.path")
    return {"train": "data.path"} | ({"test": "data.test_path"} if has_test else {})


def require_a_copy(folder: RunFolder, path: Path) -> None:
    if not path.exists() and not folder.model.exists():
        raise UserError(f"{folder.path} has no checkpoint yet: `resume` it first")


def held_out_report(result: Mapping[str, Any], unit: str) -> Iterator[str]:
    """Yield the lines that `eval` prints for figures on the `unit`s of a file."""
    score = "accuracy" if "accuracy" in result else "rmse"
    for each in result["runs"]:
        rest = f"on {result[unit]:,} {unit} (loss {each['loss']:.4g})"
        yield f"seed {each['seed']}: {score} {each[score]:.4g} {rest}"
    if len(result["runs"]) > 1:
        yield f"mean {score} {result[score]:.4g}"
