"""Forgets by retraining from scratch, on the run's own copies of its data."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.people import Forgotten, all_but
from trl_unlearn.core.state import State
from trl_unlearn.methods.base import Context, InputCopy, StoredRun
from trl_unlearn.methods.lookup import build_runner, is_built_in, method_of
from trl_unlearn.store import lineage
from trl_unlearn.store.descendants import relatives
from trl_unlearn.store.lineage import pays_rewards
from trl_unlearn.store.opening import open_run, require_as_checkpointed, seed_folders
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import select_device
from trl_unlearn.training.runner import train_through
from trl_unlearn.unlearning.budget import Budget
from trl_unlearn.unlearning.filing import DeletionOutcome, RequestDetails, file_receipt
from trl_unlearn.unlearning.request import DeletionRequest
from trl_unlearn.unlearning.rewriting import rewriting_without
from trl_unlearn.unlearning.stale_parents import StaleParents
from trl_unlearn.unlearning.subjects import people_in

FROM_ANOTHER_PACKAGE = (
    "anything that the method {!r} reads or keeps without declaring it: it is from another "
    "package, and this receipt rests on its word"
)


def require_checkpoints(run: StoredRun[Any]) -> int:
    """Return the step that all seeds have reached, and refuse a run that lacks their files."""
    folder, config = run.folder, run.config
    runs = seed_folders(folder, config)
    step = min(map(require_as_checkpointed, runs, config.for_each_seed()))
    if not all(own.checkpoint.exists() for own in runs):
        raise UserError(f"{folder.path} has no checkpoint yet: `resume` it first")
    for own in runs:
        if not own.summary.exists():
            raise UserError(f"{own.summary} is missing: `resume` writes it again")
    return step


class Retraining:
    """Retrains a run without some users, or any whom its parents have forgotten since."""

    def __init__(
        self, run: StoredRun[Any], request: DeletionRequest, known: Sequence[RunFolder] = ()
    ) -> None:
        self._run, self._request, self._runs = run, request, seed_folders(run.folder, run.config)
        self._step = require_checkpoints(run)
        self._parents = StaleParents(run, known)
        self._budget = Budget(run) if run.config.value_of("privacy.epsilon") else None

    def knows(self, users: frozenset[str]) -> set[str]:
        theirs = self._parents.forgotten()
        known = {user for user in users if any(user in each for each in theirs)}
        return known.union(*(people_in(seed, users) for seed in self._run.seeds()))

    def cost(self) -> str:
        """Describe the cost of retraining in a phrase, for the operator to agree to."""
        summary, seeds = self._runs[0].read_summary(), len(self._runs)
        metrics, phrase = summary["metrics"], f"{self._step:,} steps"
        phrase += f" for each of {seeds} seeds" * (seeds > 1)
        if speed := metrics.get("time/steps_per_second"):
            phrase += f", which took about {max(1, seeds * self._step / speed):,.0f} s"
        if questions := metrics.get("mentor/queries"):
            phrase += f", with about {seeds * questions:,.0f} new questions to the mentor"
        if budget := self._budget:
            epsilon = summary["privacy"]["budget"]
            phrase += f", and epsilon {epsilon:g} once more if the present model was released"
            phrase += f" ({seeds * epsilon:g} for all the seeds)" * (seeds > 1)
            phrase += f", which makes {budget.after_another:.3g} over a model's fits"
        return phrase

    def without(self, users: frozenset[str], details: RequestDetails) -> dict[str, Any]:
        """Train the run again without these people, and return the operator's receipt."""
        folder, request, parents = self._run.folder, self._request, self._parents.as_of_now()
        forgotten = folder.read_forgotten().adding(users).joining(self._parents.forgotten())
        stale = {each.link.key: each for each in parents if each.link.key in self._parents.renewed}
        with rewriting_without(self._run, forgotten) as staged, ExitStack() as cleanup:
            _, config = open_run(staged.path)
            runs, configs = seed_folders(staged, config), config.for_each_seed()
            user_filter = all_but(config.exclude_users, forgotten)
            lineage.record(parents, folder, staged)
            for old, new, own in zip(self._runs, runs, configs, strict=True):
                new.make_private()
                copy = InputCopy(new, user_filter, stale)
                method_of(config).copy_inputs(StoredRun(old, own), copy)
                _copy_reward_models(old, copy, config)
                lineage.record(parents, old, new)
            copies = {path.name: path for path in runs[0].parent_copies.glob("*")}
            used = lineage.with_paths(configs[0], self._parents.paths | copies)
            used = used.model_copy(update={"device": request.device or config.device})
            seeds, device = [each.seed for each in configs], select_device(used, cleanup)
            user_objects = self._run.user_objects
            context = Context(
                used,
                seeds,
                user_objects,
                user_filter,
                device,
                cleanup,
                runs[0],
                replaced=self._runs[0],
            )
            train_through(build_runner(configs, context), runs, self._step, request.progress)
            require_gone(StoredRun(runs[0], configs[0]), users, forgotten)
            outcome = self._outcome(forgotten, users, runs[0], staged)
            receipt = file_receipt(folder, staged, outcome, details)
        lineage.register(parents, folder)
        return receipt

    def _outcome(
        self, forgotten: Forgotten, users: frozenset[str], new: RunFolder, staged: RunFolder
    ) -> DeletionOutcome:
        folder, config, renewed = self._run.folder, self._run.config, list(self._parents.renewed)
        hashes, summary = forgotten.hashes - folder.read_forgotten().hashes, new.read_summary()
        claim: State = {"method": "retrain"}
        has_start = "transfer.start" in config.parent_runs() and lineage.start_has_people(new)
        if reason := self._parents.doubt(users, hashes - forgotten.hashes_of(users), has_start):
            claim["reason"] = reason
        if renewed:
            claim["rebuilt_for"] = renewed
        if self._budget:
            claim["privacy"] = self._budget.spend(summary["privacy"], staged)
        relative_to = "a run with the same config and seed that they never came to"
        steps = len(self._runs) * summary["step"]
        cost = {"steps": steps, "steps_to_retrain": steps}
        outside = relatives(folder, config, renewed)
        if not is_built_in(config):
            outside.append(FROM_ANOTHER_PACKAGE.format(config.method))
        return DeletionOutcome(claim, relative_to, {"cost": cost}, outside)


def _copy_reward_models(old: RunFolder, to: InputCopy, config: RunConfig) -> None:
    """Keep the run's copies of the reward models that pay it, or take a stale one afresh."""
    for key in filter(pays_rewards, config.parent_runs()):
        if key in to.stale:
            lineage.copy_rewards({key: to.stale[key].seed_folder.path}, to.folder)
        elif (copy := old.parent_copies / key).is_dir():
            lineage.copy_rewards({key: copy}, to.folder)


def require_gone(run: StoredRun[Any], users: frozenset[str], forgotten: Forgotten) -> None:
    """Raise if the method has kept records of these users, or of anyone else who is forgotten."""
    method = method_of(run.config)
    held = {file.key: file.records for file in method.users(run, users)}
    for place, records in (held | {"its episodes": method.visitors(run, users)}).items():
        if any(count and user in forgotten for user, count in records.items()):
            raise RunError(f"method {run.config.method} has kept their records from {place}")
