"""Finds the runs that were built from a run, which a deletion there leaves out of date."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.format_1.lineage import unlinked_children
from trl_unlearn.store.export_records import exports_to_recall
from trl_unlearn.store.lineage import Way, backbone_of, built_from, find_parents, read_notes
from trl_unlearn.store.opening import parent_run
from trl_unlearn.store.origins import BACKBONE
from trl_unlearn.store.run_folder import RunFolder


class Descendants(NamedTuple):
    """The runs `found`, each after its parents, and the last known paths of those `missing`."""

    found: list[RunFolder]
    missing: list[Path]


def descendants(root: RunFolder) -> Descendants:
    """Find the runs that learned from this one's users, directly or through other runs."""
    root, order = RunFolder(root.path.resolve()), list[RunFolder]()
    seen, missing = {root}, list[Path]()

    def visit(parent: RunFolder) -> None:
        children, lost = _children(parent)
        missing.extend(lost)
        for child in reversed(children):
            if child not in seen:
                seen.add(child)
                visit(child)
                order.append(child)

    visit(root)
    return Descendants(order[::-1], list(dict.fromkeys(missing)))


def _children(parent: RunFolder) -> Descendants:
    notes, children, met = read_notes(parent), [], set()
    for place in sorted(set(_places(parent, notes)), key=lambda each: each.path):
        with suppress(UserError, OSError):  # Not our run, or one that is reported as missing.
            parents = [] if parent_run(place) else find_parents(place, [parent])
            met |= {link.token for link, _ in parents}
            if any(found == parent and link.revision for link, found in parents):
                children.append(place)
    lost = [way.ends(parent)[0].path for token, way in notes if token not in met]
    return Descendants(children, lost)


def _places(parent: RunFolder, notes: list[tuple[str, Way]]) -> Iterator[RunFolder]:
    """Yield the children's recorded folders, and nearby runs in case one was renamed."""
    noted = {place for _, way in notes for place in way.ends(parent)}
    yield from noted
    for around in {each.path.parent for each in (parent, *noted)} if notes else ():
        for record in around.glob(f"*/{parent.built_from.name}"):
            yield RunFolder(record.parent.resolve())


def relatives(
    folder: RunFolder, config: RunConfig, renewed: Collection[str] = (), is_kept: bool = False
) -> list[str]:
    """Describe for a receipt the parent and child runs that a deletion here does not reach.

    If the model `is_kept`, nothing is rebuilt.
    """
    until = "if it has their records: forget there too" if is_kept else "until rebuilt"
    then = "forget there too" if is_kept else "forget there, and rebuild"
    harmless = {link.key for link in built_from(folder) if not link.revision}
    found, missing = descendants(folder)
    exports = [Path(each["path"]) for each in exports_to_recall(folder)]
    named = config.parent_runs()
    if backbone := backbone_of(folder, config):
        link, run = backbone
        source = Way.between(folder, run).relative if run else f"the run behind {link.given}"
        named[BACKBONE] = source
    return [
        *(
            f"{given}, and what this run took from it as its {key}: {then}"
            for key, given in named.items()
            if key not in renewed and key not in harmless
        ),
        *(
            f"{Way.between(folder, child).relative}, which was built from this run, {until}"
            for child in (*found, *map(RunFolder, missing))
        ),
        *(
            f"{Way.between(folder, RunFolder(child)).relative}, which an earlier version trained "
            "from an export of this run: train a new run in its place, from a new export"
            for child in unlinked_children(folder.path.resolve(), exports)
        ),
    ]
