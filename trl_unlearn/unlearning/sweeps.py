"""Forgets people in every run of a sweep."""

from collections.abc import Callable
from typing import Any

from trl_unlearn.core.errors import NeedsConsentError, RunError, UserError
from trl_unlearn.core.spellings import listed
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.store.descendants import relatives
from trl_unlearn.store.mentions import unnamed
from trl_unlearn.store.opening import seed_folders
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.sweep_folder import SweepFolder
from trl_unlearn.unlearning.deletion import Deletion, require_known
from trl_unlearn.unlearning.filing import DeletionOutcome, RequestDetails, file_receipt
from trl_unlearn.unlearning.request import DeletionRequest
from trl_unlearn.unlearning.rewriting import locked_run, rewriting

Receipt = dict[str, Any]

ALSO_REFITTED = (
    ". That also fits {:,} private ones again, and spends their epsilon: to keep their models, "
    "forget in each of those first"
)
OTHER_RUNS = (
    "the sweep's other runs, each of which has a receipt of its own once it has forgotten, and any "
    "that was moved out of its folder"
)


def forget_in_sweep(
    sweep: SweepFolder, request: DeletionRequest, follow_up: Callable[[RunFolder, Receipt], Receipt]
) -> Receipt:
    """Check the request against every run, and then change each in its own transaction.

    A run that fails is left as it was, and does not stop the others.
    """
    with RunFolder(sweep.path).locked():
        runs = sweep.present_runs()
        users, receipts, failed = _checked(sweep, runs, request), {}, {}
        for folder in runs:
            try:
                with locked_run(folder.path, "forget", request.user_objects) as (run, cleanup):
                    if _is_started(run):
                        receipt = Deletion(run, request, cleanup).carry_out([OTHER_RUNS])
                    else:
                        receipt = _reset(run, users, request)
                receipts[str(folder.path)] = follow_up(folder, receipt)
            except (UserError, RunError) as error:
                failed[str(folder.path)] = str(error)
    return {"folder": str(sweep.path), "runs": receipts, "failed": failed}


def siblings_with(folder: RunFolder, users: frozenset[str]) -> list[str]:
    """Name the other runs of this one's sweep that have not forgotten these people."""
    own = RunFolder(folder.path.resolve())
    around = own.path.parent
    others = SweepFolder(around).present_runs() if RunFolder(around).is_sweep else []
    names = [
        run.path.name
        for run in others
        if run != own and not all(map(run.read_forgotten().__contains__, users))
    ]
    shown = ", ".join(names[:20]) + f" and {len(names) - 20:,} more" * (len(names) > 20)
    return [f"{shown} of the same sweep: give `forget` the sweep's folder"] * bool(names)


def _is_started(run: StoredRun[Any]) -> bool:
    seeds = seed_folders(run.folder, run.config)
    return any(own.checkpoint.exists() or own.model.exists() for own in seeds)


def _checked(sweep: SweepFolder, runs: list[RunFolder], request: DeletionRequest) -> frozenset[str]:
    """Return the request's users, checking that some run has each and retraining is allowed."""
    asked, known, prices, unstarted = set(request.asked), set[str](), [], 0
    kept = 0
    for folder in runs:
        with locked_run(folder.path, "forget", request.user_objects) as (run, cleanup):
            if _is_started(run):
                plan = Deletion(run, request, cleanup)
                asked, known = asked | plan.asked, known | (plan.asked - plan.unknown)
                prices += [plan.price] * bool(plan.price and plan.users - plan.unknown)
                kept += plan.keeps_the_model
            else:
                unstarted += 1
    if unstarted and asked - known:
        raise UserError(
            f"the runs of {sweep.path} that have trained have no {listed(asked - known)}, and "
            f"{unstarted:,} more have no checkpoint to look in: continue the sweep first, or "
            "delete those runs; nothing has changed"
        )
    require_known(sweep.path, frozenset(asked - known))
    if prices and not request.retrain:
        raise NeedsConsentError(
            f"{len(prices):,} of the runs in {sweep.path} cannot forget but by training again, "
            f"the first for {prices[0]}" + ALSO_REFITTED.format(kept) * bool(kept)
        )
    return frozenset(asked)


def _reset(run: StoredRun[Any], users: frozenset[str], request: DeletionRequest) -> Receipt:
    """Take a run that has no checkpoint back to its config, so that it trains without them."""
    folder, config, before = run.folder, run.config, run.folder.read_forgotten()
    new = frozenset(user for user in users if user not in before)
    counts = {"forgotten": len(new), "already_forgotten": len(users - new)}
    if not new:
        return {"receipt": None} | counts
    relative_to = "a run that is yet to train, without them"
    outcome = DeletionOutcome({"method": "reset"}, relative_to, {}, relatives(folder, config))
    forgotten = before.adding(new)
    with rewriting(folder, unnamed(config, forgotten, has_copies=False), forgotten) as staged:
        details = RequestDetails(request.reference, len(new), outside=[OTHER_RUNS])
        return file_receipt(folder, staged, outcome, details) | counts
