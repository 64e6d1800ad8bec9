"""Finds the parents that a retrained run must read again, and whether its deletion is exact."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import Forgotten
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.methods.lookup import has_ids
from trl_unlearn.store import lineage
from trl_unlearn.store.opening import open_run, read_model
from trl_unlearn.store.origins import BACKBONE
from trl_unlearn.store.receipts import IN_A_PARENT, all_exact
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.unlearning.subjects import holds_another_spelling

logger = logging.getLogger(__name__)

IN_THE_BACKBONE = f"{BACKBONE} learned from people, and is not known to be rid of these."
OTHER_SPELLING = (
    "The run has an id that differs only in spelling from one that its parent forgot: forget that "
    "one here too."
)


class StaleParents:
    """A run's parents. `renewed` are those that have since forgotten someone, by config key.

    `known` are extra folders in which to look for a parent that has moved.
    """

    def __init__(self, child: StoredRun[Any], known: Sequence[RunFolder]) -> None:
        self._child, folder, config = child, child.folder, child.config
        named = {*config.parent_runs(), BACKBONE}
        given = {link.key: link.given for link in lineage.built_from(folder)}
        # Only `mentor.run` may be edited: to follow a run that has moved, or to take another.
        edited = {
            link.key: lineage.Parent(link, run)
            for link, run in lineage.trace_runs(config)
            if given.get(link.key, link.given) != link.given
        }
        known = [*known, *(run for _, run in edited.values() if run)]
        outdated = {link.key for link in lineage.outdated_by(folder, known)}
        self.parents = [
            edited.get(each.link.key, each)
            for each in lineage.find_parents(folder, known)
            if each.link.key in named
        ]
        self.renewed = {link.key: run for link, run in self.parents if run and link.key in outdated}
        for link, run in self.parents:
            if run is None and link.revision:
                logger.warning("%s, its %s, is not found, so is not checked", link.given, link.key)
        for key, run in self.renewed.items():
            if lineage.outdated_by(run, known):
                raise UserError(f"{run.path}, its {key}, is out of date too: rebuild that first")

    @property
    def paths(self) -> dict[str, Path]:
        return {link.key: link.inside(run).path for link, run in self.parents if run}

    def forgotten(self) -> list[Forgotten]:
        """List whom the renewed parents have forgotten, where their ids apply to this run."""
        return [_forgotten_in(run, self._child) for run in self.renewed.values()]

    def as_of_now(self) -> list[lineage.Parent]:
        """Return the parents, with the links to the renewed ones brought up to date."""
        return [
            lineage.Parent(_renewed(link, run) if run and link.key in self.renewed else link, run)
            for link, run in self.parents
        ]

    def doubt(self, users: frozenset[str], inherited: frozenset[str], has_start: bool) -> str:
        """Return why the deletion is not exact, or "" if it is.

        `inherited` are the hashes of the users whom parents forgot. `has_start` says that the run's
        pretrained weights learned from users.
        """
        # A later rebuild may clear a doubt about a parent, so that must hide no other.
        inexact = (IN_A_PARENT.format(key) for key, at in self.renewed.items() if not all_exact(at))
        return self._lasting_doubt(users, inherited, has_start) or next(inexact, "")

    def _lasting_doubt(
        self, users: frozenset[str], inherited: frozenset[str], has_start: bool
    ) -> str:
        child = self._child
        for theirs in self.forgotten():
            if theirs.hashes and holds_another_spelling(child, theirs.adding(users)):
                return OTHER_SPELLING
        start_run = next((run for link, run in self.parents if link.key == "transfer.start"), None)
        is_exact = start_run and all_exact(start_run)
        theirs = _forgotten_in(start_run, child) if start_run and is_exact else Forgotten()
        if has_start and not _covers(theirs, users, inherited):
            return "transfer.start learned from people, and is not known to be rid of these."
        if BACKBONE in self.renewed:
            theirs = _forgotten_in(self.renewed[BACKBONE], child)
            return "" if _covers(theirs, users) else IN_THE_BACKBONE
        return backbone_doubt(child, users)


def backbone_doubt(child: StoredRun[Any], users: Collection[str]) -> str:
    """Say why a deletion is not exact in a run that keeps its backbone, if it is not."""
    if not (backbone := lineage.backbone_of(child.folder, child.config)):
        return ""
    link, run = backbone
    # Without a stored link, the export in that place may not be the one that it trained on.
    is_current = link in lineage.built_from(child.folder) and lineage.is_current(backbone)
    if run and is_current and all_exact(run) and _covers(_forgotten_in(run, child), users):
        return ""
    return IN_THE_BACKBONE


def _forgotten_in(parent: RunFolder, child: StoredRun[Any]) -> Forgotten:
    """Read whom a parent has forgotten. A row's number means nothing to another run."""
    if has_ids(child.folder, child.config) is False or has_ids(*open_run(parent.path)) is False:
        return Forgotten()
    return parent.read_forgotten()


def _covers(theirs: Forgotten, users: Collection[str], hashes: Collection[str] = ()) -> bool:
    return all(user in theirs for user in users) and theirs.hashes.issuperset(hashes)


def _renewed(link: lineage.Link, run: RunFolder) -> lineage.Link:
    update: dict[str, object] = {"revision": lineage.revision_of(run)}
    if link.model:
        update["model"] = lineage.lasting_model(link.key, link.inside(run))
    if link.key == BACKBONE:
        own, config = open_run(link.inside(run).path)
        update["privacy"] = lineage.privacy_of(own, config, read_model(own, tensors=False))
    return link.model_copy(update=update)
