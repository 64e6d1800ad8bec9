"""Finds the files of a table, from paths that may be folders or globs."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.table_source import FROM_PYTHON, MAX_FILES, TableSource

logger = logging.getLogger(__name__)

TABLE_KINDS = ("csv", "tsv", "txt", "xlsx", "jsonl", "ndjson", "json", "parquet")
# What people and programs leave beside their data, and no one would take for it.
NEVER_DATA = re.compile(
    r"(?i)\..*|~\$.*|__macosx|_success|_(common_)?metadata|_(started|committed)_\d+"
    r"|thumbs\.db|desktop\.ini|(metadata|dataset_infos?)\.json"
    r"|(readme|licen[cs]e|notice|changelog)(\.(md|txt|rst))?"
)
HUB_PREFIX = "hf:"
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class TableFile(NamedTuple):
    """A file or saved data set, its `#part` if any, and the cells that its folders give a row."""

    path: Path
    part: str | None
    folder_cells: dict[str, str | None]


def kind_of(path: Path) -> str:
    """Return a file's ending, without any `.gz`."""
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def is_saved_set(path: Path) -> bool:
    """Return whether `datasets` saved this folder."""
    layouts = ["dataset_dict.json"], ["state.json", "dataset_info.json"]
    return any(all(os.path.isfile(path / name) for name in each) for each in layouts)  # noqa: PTH113


def hub_name(source: TableSource) -> tuple[str, str | None] | None:
    """Return the name and `#part` of a Hugging Face data set, or None if this may be a path."""
    name, _, part = source.paths[0].partition("#") if len(source.paths) == 1 else ("", "", "")
    if name.startswith(HUB_PREFIX):
        return name.removeprefix(HUB_PREFIX).removeprefix("//datasets/"), part or None
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    is_file = kind_of(Path(name)) in (*TABLE_KINDS, "npz", "xls")
    return (name, part or None) if is_name and not (is_file or _exists(Path(name).parent)) else None


def is_at_hand(source: TableSource) -> bool:
    """Return whether a table is still in memory or on this machine's disk."""
    try:
        return not source.paths or bool(find_files(source))
    except UserError:
        return False


def files_to_read(source: TableSource) -> list[TableFile]:
    """Return a table's files, with a warning of any beside them that are left out."""
    files, left = find_files(source)
    if left:
        names = ", ".join(map(str, left[:3])) + f" and {len(left) - 3:,} more" * (len(left) > 3)
        logger.warning("not read as part of %s: %s", source, names)
    return files


def find_files(source: TableSource) -> tuple[list[TableFile], list[Path]]:
    """Return a table's files in the order of reading, and others beside them that might be data.

    A list keeps its order. A folder or a glob is in order of name, with 2 before 10.
    """
    if FROM_PYTHON in source.paths:
        raise UserError(
            "this run's table was passed in Python, and is needed again: call this from Python, "
            "with `data=`"
        )
    found: list[tuple[Path, str | None]] = []
    roots, left = [], []
    for given in source.paths:
        name, _, part = given.rpartition("#")
        if not name or _exists(given) or not (_exists(name) or name.lower().endswith(".xlsx")):
            name, part = given, ""
        root, files, others = _expand(Path(os.path.expanduser(name)))  # noqa: PTH111
        found += [(file, part or None) for file in files]
        roots.append(os.path.abspath(root))  # noqa: PTH100
        left += others
    if len(source.paths) == 1 and found[0][0] == root:  # A file by itself, wherever it lies.
        return [TableFile(*found[0], {})], left
    seen = set()
    for path, chosen in found:
        if (same := (path.resolve(), chosen)) in seen:
            raise UserError(f"{path} comes twice among the files of {source}")
        seen.add(same)
    top = Path(os.path.commonpath(roots))
    while "=" in top.name:
        top = top.parent
    return [TableFile(path, part, _folder_cells(path, top)) for path, part in found], left


def _exists(path: str | Path) -> bool:
    return os.path.lexists(os.path.expanduser(path))  # noqa: PTH111


def _expand(path: Path) -> tuple[Path, list[Path], list[Path]]:
    """Return the part of a path before any wildcard, its tables, and its other files."""
    root = path
    if not _exists(path) and glob.has_magic(str(path)):
        root = next(each for each in path.parents if _exists(each) or not glob.has_magic(str(each)))
        names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        if not (matches := [root / name for name in names]):
            raise UserError(f"no file matches {path}")
    elif not _exists(path):
        raise UserError(f"cannot read {path}: No such file or directory")
    elif not path.is_dir() or is_saved_set(path):
        return path, [path], []
    else:
        matches = [path]
    found = set()
    for file in (file for match in matches for file in _walk(match, root)):
        found.add(file)
        if len(found) > MAX_FILES:
            raise UserError(f"{path} has more than the {MAX_FILES:,} files supported")
    files = sorted(found, key=_natural_order)
    # Spark marks what is not data with an underscore. A .txt beside other tables is a note.
    marked = re.compile(r"_[^=]*").fullmatch
    usable = [each for each in files if not any(map(marked, each.relative_to(root).parts))]
    kinds = set(map(kind_of, usable)) & {*TABLE_KINDS, "npz"}
    kinds = kinds - {"txt"} or kinds
    tables = [each for each in usable if kind_of(each) in kinds or is_saved_set(each)]
    if not tables:
        raise UserError(f"{path} has no file that ends in {endings()}")
    return root, tables, sorted(found.difference(tables))


def endings() -> str:
    return f"{', '.join(f'.{kind}' for kind in TABLE_KINDS)}, or that and .gz"


def _walk(path: Path, root: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if any(map(NEVER_DATA.fullmatch, path.relative_to(root).parts)):
        return
    if not path.is_dir() or is_saved_set(path):
        yield path
    elif (real := path.resolve()) not in above:  # A link may lead back up.
        try:
            inner = list(path.iterdir())
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from error
        for each in inner:
            yield from _walk(each, root, above | {real})


def _natural_order(path: Path) -> tuple[list[list[str | int]], Path]:
    parts = (enumerate(re.split(r"([0-9]+)", part)) for part in path.parts)
    return [[int(text) if at % 2 else text for at, text in part] for part in parts], path


def _folder_cells(path: Path, top: Path) -> dict[str, str | None]:
    """Return the cells that a file's `key=value` folders below `top` stand for."""
    folders = Path(os.path.abspath(path)).relative_to(top).parts[:-1]  # noqa: PTH100
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {unquote(key): None if value == HIVE_NULL else unquote(value) for key, value in pairs}
