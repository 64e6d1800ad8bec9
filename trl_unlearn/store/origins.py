"""Traces an exported text model to its run, so that a run which fine-tunes it has a parent.

The origin is a key of the classifier's `config.json`, and so goes wherever the weights go. It holds
no path, only one byte of a hash of each folder's name above the run: enough to narrow the search,
and too little to reveal a name.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from trl_unlearn.core.guarantees import Guarantee
from trl_unlearn.core.stored import damaged
from trl_unlearn.store.run_folder import RunFolder

ORIGIN_KEY = "trl_unlearn_origin"
# The config key that names an export, where those of other parents name a run.
BACKBONE = "reward.backbone"


class Origin(BaseModel):
    """An export's source: the `token` of its record in the run, and the run's `revision` then.

    `privacy` has the model's guarantee, then its backbone's and so on. None is not private.
    """

    token: str = Field(pattern=r"^[0-9a-f]+$")
    hints: list[int] = Field(max_length=256)
    seed: int | None
    revision: str = Field(min_length=1)
    privacy: list[Guarantee | None] = Field(min_length=1)


def _hint(token: str, name: str) -> int:
    return hashlib.blake2b(f"{token}/{name!a}".encode(), digest_size=1).digest()[0]


def hints_to(run: RunFolder, token: str) -> list[int]:
    """Hash the name of each folder on the way to a run, its own last."""
    return [_hint(token, name) for name in run.path.resolve().parts[1:]]


def backbone_folder(name: str) -> Path | None:
    """Find the files of a backbone: in its folder or, for a name on a hub, in the hub's cache."""
    if (path := Path(name).expanduser()).is_dir():
        return path.resolve()
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            return Path(cached).parent
    return None


def name_on_a_hub(name: str | None) -> str | None:
    """Return a backbone's name, unless that may be a folder's path."""
    is_on_a_hub = name and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
    return name if name and is_on_a_hub and not Path(name).exists() else None


def read_origin(folder: Path) -> Origin | None:
    """Read an export's origin. Return None if it has none, or its config is unreadable."""
    try:
        stored = json.loads((folder / "config.json").read_bytes())[ORIGIN_KEY]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    try:
        return Origin.model_validate(stored)
    except ValidationError as error:
        raise damaged(folder / "config.json", error.errors()[0]["msg"]) from None


def find_run(origin: Origin, export: Path) -> RunFolder | None:
    """Look for the run that recorded an export, nearest first.

    Either may have been renamed, the export may have been moved, or both moved together.
    """
    for start in dict.fromkeys([*export.parents, Path.cwd(), *Path.cwd().parents]):
        for skipped in reversed(range(len(origin.hints))):
            for place in _follow(start, origin.token, origin.hints[skipped:]):
                run = RunFolder(place)
                own = run if origin.seed is None else run.of_seed(origin.seed)
                with suppress(OSError):  # Someone else's run.
                    # A backbone that a rebuild made has the token of its link.
                    is_linked = any(run.used_by.glob(f"{origin.token}-*"))
                    if is_linked or (own.exports / f"{origin.token}.json").exists():
                        return RunFolder(place.resolve())
    return None


def _follow(start: Path, token: str, hints: Sequence[int]) -> Iterator[Path]:
    """Yield the folders that fit the hints, and those beside them in case of a new name."""
    inside: list[Path] = []
    with suppress(OSError):
        inside = sorted(start.iterdir())
    fitting = [path for path in inside if _hint(token, path.name) == hints[0]]
    if len(hints) == 1:
        yield from dict.fromkeys([*fitting, *inside])
    else:
        for path in fitting:
            yield from _follow(path, token, hints[1:])
