"""Erases people from a run that is private for each of them, and keeps its model.

Such a model is already within (epsilon, delta) of one trained without any one person. So removing
their rows is certified removal (Guo et al., 2020), and spends nothing.
"""

import shutil
from typing import Any

from trl_unlearn.core.files import flush_to_disk
from trl_unlearn.core.guarantees import Guarantee
from trl_unlearn.core.people import all_but
from trl_unlearn.core.state import State, load_state, save_state
from trl_unlearn.methods.base import InputCopy, KeepsItsModel, StoredRun
from trl_unlearn.privacy.composition import group_privacy
from trl_unlearn.store import receipts
from trl_unlearn.store.descendants import relatives
from trl_unlearn.store.events import copy_events
from trl_unlearn.store.opening import open_run
from trl_unlearn.unlearning.filing import DeletionOutcome, RequestDetails, file_receipt
from trl_unlearn.unlearning.retraining import require_checkpoints, require_gone
from trl_unlearn.unlearning.rewriting import rewriting_without
from trl_unlearn.unlearning.subjects import people_in

RELATIVE_TO = "a run with the same config that they never came to"
PUBLIC_METRICS = "the held-out metrics, whose votes data.test_is_public declares public"


class Erasing:
    """Rewrites a run's private files without some people. Its model and curves stay as they are."""

    def __init__(self, run: StoredRun[Any], method: KeepsItsModel, guarantee: Guarantee) -> None:
        require_checkpoints(run)
        self._run, self._method, self._guarantee = run, method, guarantee

    def knows(self, users: frozenset[str]) -> set[str]:
        return set[str]().union(*(people_in(seed, users) for seed in self._run.seeds()))

    def without(self, users: frozenset[str], details: RequestDetails) -> dict[str, Any]:
        """Remove these people's rows, and return the operator's receipt."""
        folder, config = self._run.folder, self._run.config
        forgotten = folder.read_forgotten().adding(users)
        outside = relatives(folder, config, is_kept=True)
        outside += [PUBLIC_METRICS] * bool(config.value_of("data.test_is_public"))
        outcome = DeletionOutcome(self._claim(len(users)), RELATIVE_TO, {}, outside)
        with rewriting_without(self._run, forgotten) as staged:
            rest = StoredRun(*open_run(staged.path))
            for old, new in zip(self._run.seeds(), rest.seeds(), strict=True):
                self._copy(old, new)
                require_gone(new, users, forgotten)
            return file_receipt(folder, staged, outcome, details)

    def _copy(self, old: StoredRun[Any], new: StoredRun[Any]) -> None:
        here, there = old.folder, new.folder
        checkpoint, forgotten = load_state(here.checkpoint), there.read_forgotten()
        to = InputCopy(there, all_but(old.config.exclude_users, forgotten), {})
        checkpoint |= {
            "job": self._method.erase_rows(old, to, checkpoint["job"]),
            "config": new.config.model_dump(),
            "forgotten": len(forgotten.hashes),
            "events": copy_events(here.path, there.path, checkpoint["events"], there.config),
        }
        save_state(there.checkpoint, checkpoint)
        for name in (here.summary.name, here.model.name):
            flush_to_disk(shutil.copyfile(here.path / name, there.path / name))

    def _claim(self, people: int) -> State:
        """State the guarantee for all who were erased since the last fit, and for each alone."""
        people += sum(len(each["users"]) for each in receipts.since_last_fit(self._run.folder))
        each = self._guarantee
        epsilon, delta = group_privacy(each.epsilon, each.delta, people)
        alone = each.model_dump(exclude={"unit", "count_is_public"})
        certified = {"people": people, "epsilon": epsilon, "delta": delta, "each": alone}
        kept = {"weights_unchanged": True, "exports_to_recall": []}
        return {"guarantee": receipts.CERTIFIED, "certified": certified, **kept}
