"""Which of its parents a run reads afresh when it is trained again, and what it may then claim."""

import logging
from collections.abc import Sequence
from pathlib import Path

from trl_unlearn.api import lineage
from trl_unlearn.api.parents import parents_named
from trl_unlearn.api.receipts import all_exact
from trl_unlearn.configs.loading import Config
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import Forgotten
from trl_unlearn.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


class Renewal:
    """`renewed` are the parents that have forgotten someone, by key. `known` are places to look."""

    def __init__(self, folder: RunFolder, config: Config, known: Sequence[RunFolder]) -> None:
        named = parents_named(config)
        given = {link.key: link.given for link in lineage.built_from(folder)}
        # Only `mentor.run` may be edited: to follow a run that has moved, or to take another.
        edited = {
            link.key: lineage.Parent(link, run)
            for link, run in lineage.trace(config)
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
        return [run.read_forgotten() for run in self.renewed.values()]

    def as_of_now(self) -> list[lineage.Parent]:
        return [
            lineage.Parent(link.model_copy(update={"revision": lineage.revision_of(run)}), run)
            if run and link.key in self.renewed
            else lineage.Parent(link, run)
            for link, run in self.parents
        ]

    def doubt(self, users: frozenset[str], inherited: frozenset[str], has_start: bool) -> str:
        """Why it is not exact. `inherited` are hashes, and `has_start` is of one with people."""
        for key, run in self.renewed.items():
            if not all_exact(run):
                return f"A deletion in its {key} was approximate."
        lender = next((run for link, run in self.parents if link.key == "transfer.start"), None)
        theirs = lender.read_forgotten() if lender and all_exact(lender) else Forgotten()
        if has_start and not (all(user in theirs for user in users) and inherited <= theirs.hashes):
            return "transfer.start learned from people, and is not known to be rid of these."
        return ""
