"""Recovers the links between runs and exports that format 1 did not record."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trl_unlearn.core.format_1.privacy import public_statement, receipt
from trl_unlearn.core.stored import read_json


def links_record(links: Any) -> Any:
    """Upgrade `built_from.json`, which was the bare list of links."""
    return {"links": links} if isinstance(links, list) else links


def is_export(folder: Path) -> bool:
    """Recognise an export by its model card or, if it predates cards, by its privacy.json."""
    return is_classifier(folder) or "Exported by trl_unlearn " in _card(folder)


def is_classifier(folder: Path) -> bool:
    """Recognise an exported text reward model, whose config.json does not name its origin."""
    try:
        stated = (folder / "privacy.json").read_bytes()
    except OSError:
        return False
    return b'"mechanism"' in stated and (folder / "config.json").is_file()


def unrecorded_exports(run: Path) -> Iterator[Path]:
    """Yield the exports anywhere inside the run, and in the default places beside it."""
    inside = {path.parent for name in ("README.md", "privacy.json") for path in run.rglob(name)}
    names = ["export", *(f"{seed.name}-export" for seed in run.glob("seed_*"))]
    beside = {Path(f"{run}-{name}") for name in names}
    unmarked = {path for path in beside if not (path / "export.json").exists()}
    return filter(is_export, sorted(inside | unmarked))


def unlinked_children(run: Path, exports: Sequence[Path]) -> Iterator[Path]:
    """Yield the runs, beside this one or its exports, that use one of `exports` as a backbone."""
    around = {path.parent for path in (run, *exports)} if exports else ()
    for file in sorted(file for place in around for file in place.glob("*/config.yaml")):
        with suppress(OSError, ValueError, TypeError, KeyError, yaml.YAMLError):  # Not our config.
            given = Path(yaml.safe_load(file.read_bytes())["reward"]["backbone"]).expanduser()
            names = tuple(name for name in given.parts if name != "..")
            is_linked = (file.parent / "built_from.json").exists()
            if not is_linked and any(path.parts[-len(names) :] == names for path in exports):
                yield file.parent


def _card(folder: Path) -> str:
    try:
        return (folder / "README.md").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def exported_privacy(export: Path) -> dict[str, Any]:
    """Read an export's privacy statement, without the entries that reveal the number of units."""
    stated = public_statement(read_json(export / "privacy.json", unit=str))
    return stated | {"refits": receipt({"privacy": stated.get("refits")})["privacy"]}


def exported_from(export: Path) -> Path | None:
    """Return the run that an export came from, which only its default folder name can show."""
    run = export.with_name(export.name.removesuffix("-export") or export.name)
    return run if run != export and (run / "backbone").is_dir() else None


def deletions_before(export: Path) -> int:
    """Read from an export's card how many deletions its run had had."""
    found = re.search(r"Deletions so far: (\d+)", _card(export))
    return int(found[1]) if found else 0
