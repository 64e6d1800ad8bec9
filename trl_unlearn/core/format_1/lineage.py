"""Links between runs without checksums, and exports that their run did not record."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any


def links_record(links: Any) -> Any:
    """`built_from.json` was the bare list of links."""
    return {"links": links} if isinstance(links, list) else links


def is_export(folder: Path) -> bool:
    """Tell one by its card or, from before there were cards, by its account of privacy."""
    is_classifier = all((folder / name).is_file() for name in ("privacy.json", "config.json"))
    return is_classifier or "Exported by trl_unlearn " in _card(folder)


def unrecorded_exports(run: Path) -> Iterator[Path]:
    """Find those anywhere inside the run, and those in the default places beside it."""
    inside = {path.parent for name in ("README.md", "privacy.json") for path in run.rglob(name)}
    names = ["export", *(f"{seed.name}-export" for seed in run.glob("seed_*"))]
    beside = {Path(f"{run}-{name}") for name in names}
    unmarked = {path for path in beside if not (path / "export.json").exists()}
    return filter(is_export, sorted(inside | unmarked))


def _card(folder: Path) -> str:
    try:
        return (folder / "README.md").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
