"""Forgets with the run's own unlearning method, which costs less than retraining."""

from contextlib import ExitStack
from typing import Any

from trl_unlearn.methods.base import StoredRun, Unlearns
from trl_unlearn.store import lineage, receipts
from trl_unlearn.store.descendants import relatives
from trl_unlearn.unlearning.filing import DeletionOutcome, RequestDetails, file_receipt
from trl_unlearn.unlearning.request import DeletionRequest
from trl_unlearn.unlearning.rewriting import rewriting_without, write_revised
from trl_unlearn.unlearning.stale_parents import backbone_doubt


class Unlearning:
    """Rewrites a run from its method's `Revision`s, which reuse what the deletion leaves valid."""

    def __init__(
        self, run: StoredRun[Any], method: Unlearns, request: DeletionRequest, cleanup: ExitStack
    ) -> None:
        self._run, self._request = run, request
        self._revisions = list(map(method.revision, run.contexts(cleanup, request.device)))

    def knows(self, users: frozenset[str]) -> set[str]:
        return {user for each in self._revisions for user in each.knows(users)}

    def without(self, users: frozenset[str], details: RequestDetails) -> dict[str, Any]:
        """Rewrite the run without these people, and return the operator's receipt."""
        folder, config = self._run.folder, self._run.config
        forgotten = folder.read_forgotten().adding(users)
        revised = [each.without(users) for each in self._revisions]
        doubts = [each.claim["reason"] for each in revised if "reason" in each.claim]
        if not revised[0].counts_earlier_deletions and not receipts.all_exact(folder):
            doubts.append(receipts.INHERITED)
        if any(link.key == "mentor.run" for link in lineage.outdated_by(folder)):
            doubts.append(receipts.OTHER_MENTOR)
        if reason := backbone_doubt(self._run, users):
            doubts.append(reason)
        claim = dict(max(revised, key=lambda each: len(each.claim.get("reason", ""))).claim)
        if doubts:
            claim["reason"] = max(doubts, key=len)
        if "equal_bits" in claim:
            claim["equal_bits"] = all(each.claim["equal_bits"] for each in revised)
        told = {"cost": receipts.totals([each.cost for each in revised])}
        told |= receipts.totals([each.told for each in revised])
        outcome = DeletionOutcome(
            claim, self._revisions[0].relative_to, told, relatives(folder, config)
        )
        kept = {path for each in revised for path in each.kept}
        with rewriting_without(self._run, forgotten, kept) as staged:
            write_revised(staged, revised, self._request.device, self._request.progress)
            return file_receipt(folder, staged, outcome, details)
