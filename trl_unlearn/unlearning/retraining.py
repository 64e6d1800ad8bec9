"""Forgetting by plain retraining, from the run's own copies of its data."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from trl_unlearn.configs.loading import Config
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import Forgotten, all_but
from trl_unlearn.core.state import State
from trl_unlearn.store import lineage, receipts
from trl_unlearn.store.descendants import relatives
from trl_unlearn.store.opening import open_run, require_as_checkpointed, seed_folders
from trl_unlearn.store.parents import parents_named, with_paths
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.runner import assemble
from trl_unlearn.unlearning.filing import DeletionOutcome, RequestDetails, file_receipt
from trl_unlearn.unlearning.request import DeletionRequest
from trl_unlearn.unlearning.rewriting import rewriting_without, train_through
from trl_unlearn.unlearning.staging import stage_inputs
from trl_unlearn.unlearning.stale_parents import StaleParents
from trl_unlearn.unlearning.subjects import people_in


class Retraining:
    """It also reads afresh each parent that has forgotten someone, and forgets those people too."""

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        request: DeletionRequest,
        known: Sequence[RunFolder] = (),
    ) -> None:
        self._request = request
        self._folder, self._config, self._runs = folder, config, seed_folders(folder, config)
        configs: Sequence[Config] = config.for_each_seed()
        self._step = min(map(require_as_checkpointed, self._runs, configs))
        if not all(own.checkpoint.exists() for own in self._runs):
            raise UserError(f"{folder.path} has no checkpoint yet: `resume` it first")
        for own in self._runs:
            if not own.summary.exists():
                raise UserError(f"{own.summary} is missing: `resume` writes it again")
        self._stale_parents = StaleParents(folder, config, known)

    def knows(self, users: frozenset[str]) -> set[str]:
        theirs = self._stale_parents.forgotten()
        known = {user for user in users if any(user in each for each in theirs)}
        return known.union(*(people_in(own, self._config, users) for own in self._runs))

    def cost(self) -> str:
        """As a phrase, for the operator to agree to."""
        summary, seeds = self._runs[0].read_summary(), len(self._runs)
        metrics, phrase = summary["metrics"], f"{self._step:,} steps"
        phrase += f" for each of {seeds} seeds" * (seeds > 1)
        if speed := metrics.get("time/steps_per_second"):
            phrase += f", which took about {max(1, seeds * self._step / speed):,.0f} s"
        if questions := metrics.get("mentor/queries"):
            phrase += f", with about {seeds * questions:,.0f} new questions to the mentor"
        if (epsilon := summary.get("privacy", {}).get("budget")) is not None:
            phrase += f", and epsilon {epsilon:g} once more if the present model was released"
            phrase += f" ({seeds * epsilon:g} for all the seeds)" * (seeds > 1)
        return phrase

    def without(self, users: frozenset[str], details: RequestDetails) -> dict[str, Any]:
        """Train the run again without these people, and return the operator's receipt."""
        user_objects, device = self._request.user_objects, self._request.device
        folder, stale_parents, parents = (
            self._folder,
            self._stale_parents,
            self._stale_parents.as_of_now(),
        )
        forgotten = folder.read_forgotten().adding(users).joining(stale_parents.forgotten())
        with rewriting_without(folder, self._config, forgotten) as staged, ExitStack() as cleanup:
            _, config = open_run(staged.path)
            runs, user_filter = (
                seed_folders(staged, config),
                all_but(config.exclude_users, forgotten),
            )
            lineage.record(parents, folder, staged)
            for old, new in zip(self._runs, runs, strict=True):
                stage_inputs(old, new, config, user_filter, stale_parents)
                lineage.record(parents, old, new)
            copies = {path.name: path for path in runs[0].parent_copies.glob("*")}
            used = with_paths(config, stale_parents.paths | copies)
            used = used.model_copy(update={"device": device or config.device})
            runner = assemble(
                config.for_each_seed(), user_objects, forgotten, cleanup, runs[0], used=used
            )
            train_through(runner, runs, self._step, self._request.progress)
            outcome = self._outcome(forgotten, users, runs[0])
            receipt = file_receipt(folder, staged, outcome, details)
        lineage.register(parents, folder)
        return receipt

    def _outcome(
        self, forgotten: Forgotten, users: frozenset[str], new: RunFolder
    ) -> DeletionOutcome:
        before, renewed = self._folder.read_forgotten(), list(self._stale_parents.renewed)
        hashes, summary = forgotten.hashes - before.hashes, new.read_summary()
        claim: State = {"method": "retrain"}
        is_borrowed = "transfer.start" in parents_named(self._config)
        has_start = is_borrowed and lineage.start_has_people(new)
        if reason := self._stale_parents.doubt(
            users, hashes - forgotten.hashes_of(users), has_start
        ):
            claim["reason"] = reason
        if renewed:
            claim["rebuilt_for"] = renewed
        if summary.get("privacy", {}).get("epsilon") is not None:
            earlier = self._runs[0].read_summary()["privacy"]
            claim["privacy"] = receipts.privacy_spent(
                self._folder, earlier, summary["privacy"], len(self._runs)
            )
        relative_to = "a run with the same config and seed that they never came to"
        steps = len(self._runs) * summary["step"]
        cost = {"steps": steps, "steps_to_retrain": steps}
        outside = relatives(self._folder, self._config, renewed)
        return DeletionOutcome(claim, relative_to, {"cost": cost}, outside)
