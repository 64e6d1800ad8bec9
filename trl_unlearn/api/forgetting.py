"""The `forget` command: deletes people from a run or a sweep."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trl_unlearn.api import auditing
from trl_unlearn.core.errors import NeedsConsentError, RunError, UserError
from trl_unlearn.core.files import write_text
from trl_unlearn.core.precision import usual_defaults
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.methods.base import Erasure
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store import lineage
from trl_unlearn.store.descendants import descendants
from trl_unlearn.store.opening import open_run
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.sweep_folder import SweepFolder
from trl_unlearn.store.transaction import finish_deletion
from trl_unlearn.unlearning.deletion import Deletion, require_known
from trl_unlearn.unlearning.filing import RequestDetails, operators_file
from trl_unlearn.unlearning.receipt_text import result_text
from trl_unlearn.unlearning.request import DeletionRequest, read_reference, read_users
from trl_unlearn.unlearning.retraining import Retraining
from trl_unlearn.unlearning.rewriting import locked_run
from trl_unlearn.unlearning.sweeps import forget_in_sweep, siblings_with

logger = logging.getLogger(__name__)


@usual_defaults()
def forget(
    run: str | os.PathLike[str],
    users: str | int | Iterable[str | int] = (),
    *,
    users_file: Any = None,
    by_row: bool = False,
    exact_spelling: bool = False,
    retrain: bool = False,
    rebuild: bool = False,
    reference: str | None = None,
    audit: bool = False,
    out: str | os.PathLike[str] | None = None,
    rows: Any = None,
    method: str = "auto",
    threshold: float | None = None,
    device: str | None = None,
    env: Any = None,
    source: Any = None,
    network: Any = None,
    mentor: Any = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Leave a run, or all of a sweep's, as if these people had never come.

    `by_row` says that `users` are row or episode numbers, in a run whose file had no ids.
    `exact_spelling` says that ids which differ from these only in spelling are other people's.
    `retrain` agrees to training the run again, if it has no method of its own or is out of date.
    Without it, a model that is private for each person is kept, and the removal is certified.
    `rebuild` also trains again the runs that were built from this one. `reference` goes on the
    receipt, and so does the finding of an `audit`. A Bayesian run also takes the people's `rows`
    as a table, a `method`, and its lambda as `threshold`.

    Returns the operator's copy of the receipt, which `out` also gets, as text or as `.json`. It
    adds to the stored one the `records` removed, the `cost` and `replaced_model_sha256`; `receipt`,
    the stored file's path; the counts `forgotten` and `already_forgotten`; `rebuilt`, those runs'
    receipts by folder; `out_of_date`, why each of the others still is; and `not_found`, those that
    are gone or cannot be read. For a sweep, `runs` has each one's receipt, and `failed` the errors.
    """
    sweep = SweepFolder(Path(run).expanduser())
    folders = sweep.present_runs() if sweep.exists() else [RunFolder(sweep.path)]
    runs = [open_run(each.path) for each in folders]
    request = DeletionRequest(
        read_users(users, users_file, runs[0][1].value_of("data.user_column")),
        by_row,
        exact_spelling,
        Erasure(
            None if rows is None else TableSource.of(rows, "rows").with_split(None),
            method,
            threshold,
        ),
        retrain,
        read_reference(reference),
        UserObjects(env, source, network, mentor),
        device,
        progress,
    )
    if not request.asked and rows is None:
        raise UserError("name someone to forget, with --user, --users-file or --rows")
    copy = None if out is None else operators_file(out)
    for folder, config in runs if audit else ():
        auditing.require_auditable(folder, config)

    def follow_up(folder: RunFolder, receipt: dict[str, Any]) -> dict[str, Any]:
        if audit and receipt["receipt"]:
            receipt |= {"audit": auditing.audit_deletion(folder, request.user_objects)}
        return receipt | _see_to_descendants(folder, rebuild, request)

    if sweep.exists():
        result = forget_in_sweep(sweep, request, follow_up)
    else:
        result = follow_up(folders[0], _forget_in_run(folders[0], request))
    if copy:
        _write_copy(copy, result)
    return result


def _forget_in_run(folder: RunFolder, request: DeletionRequest) -> dict[str, Any]:
    with locked_run(folder.path, "forget", request.user_objects) as (run, cleanup):
        deletion = Deletion(run, request, cleanup)
        require_known(folder.path, deletion.unknown)
        if deletion.price and not request.retrain:
            raise NeedsConsentError(
                f"{folder.path} is a {run.config.method} run, which cannot forget but by training "
                f"again: {deletion.price}"
            )
        return deletion.carry_out(siblings_with(folder, deletion.asked))


def _write_copy(path: Path, result: dict[str, Any]) -> None:
    """Save the operator's receipt. A failure is only logged, so that the caller still gets it."""
    is_json = path.suffix.lower() == ".json"
    try:
        write_text(path, json.dumps(result, indent=2) + "\n" if is_json else result_text(result))
    except OSError as error:
        logger.error("the deletion is done, but %s was not written: %s", path, error.strerror)


def _see_to_descendants(
    folder: RunFolder, rebuild: bool, request: DeletionRequest
) -> dict[str, Any]:
    """Rebuild or list the runs built from this one. One that fails does not stop the others."""
    found, missing = descendants(folder)
    known, rebuilt, left = [RunFolder(folder.path.resolve()), *found], {}, {}
    for child in found:
        try:
            finish_deletion(child)  # A rebuild that was killed after its commit.
            if (links := lineage.outdated_by(child, known)) and rebuild:
                rebuilt[str(child.path)] = _rebuild(child, known, request)
            elif links:
                left[str(child.path)] = f"by its {', '.join(link.key for link in links)}"
        except (UserError, RunError) as error:
            left[str(child.path)] = f"it could not be rebuilt: {error}"
    return {"rebuilt": rebuilt, "out_of_date": left, "not_found": list(map(str, missing))}


def _rebuild(
    child: RunFolder, known: Sequence[RunFolder], request: DeletionRequest
) -> dict[str, Any]:
    with locked_run(child.path, "forget", UserObjects()) as (run, _):
        retraining = Retraining(run, request, known)
        return retraining.without(frozenset(), RequestDetails(request.reference))
