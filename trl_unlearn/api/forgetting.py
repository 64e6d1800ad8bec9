"""`forget`."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unicodedata import normalize

from trl_unlearn.api import lineage, receipts
from trl_unlearn.api.cohort import machine_for
from trl_unlearn.api.descendants import descendants
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.retraining import Retraining
from trl_unlearn.api.revisions import Erasure
from trl_unlearn.api.rewriting import holding
from trl_unlearn.api.runs import require_as_checkpointed, seed_folders
from trl_unlearn.api.unlearning import Forgettable, Unlearning
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.core.errors import NeedsConsentError, RunError, UserError
from trl_unlearn.core.people import parse_user
from trl_unlearn.data.user_lists import read_user_list
from trl_unlearn.training.run_folder import RunFolder
from trl_unlearn.training.transaction import finish_deletion


def forget(
    run: str | os.PathLike[str],
    users: str | int | Iterable[str | int] = (),
    *,
    users_file: str | os.PathLike[str] | None = None,
    retrain: bool = False,
    rebuild: bool = False,
    rows: str | os.PathLike[str] | None = None,
    method: str = "auto",
    threshold: float | None = None,
    device: str | None = None,
    env: Any = None,
    source: Any = None,
    network: Any = None,
    mentor: Any = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Leave the run as if these people had never come, and return the receipt.

    `retrain` agrees to training the run again, if it has no method of its own or is out of date.
    `rebuild` also trains again the runs that were built from this one.

    Besides what is stored, the result has `receipt`, the file's path; the counts `forgotten` and
    `already_forgotten`; `rebuilt`, those runs' receipts by folder; `out_of_date`, why each of the
    others still is; and `not_found`, those that are gone or cannot be read. For a noisy run it has
    `episodes_replayed`, which depends on the deleted data.

    A Bayesian run also takes the people's `rows` as a file, a `method`, and its lambda as
    `threshold`.
    """
    asked, erasure = _requested(users, users_file), Erasure(rows, method, threshold)
    if not asked and rows is None:
        raise UserError("name someone to forget, with --user, --users-file or --rows")
    provided = Provided(env, source, network, mentor)
    with holding(run, "forget") as (folder, config, cleanup):
        provided.require_named_in(config)
        descendants(folder)  # A damaged record is met before anything changes.
        receipt = _forget(
            folder, config, asked, erasure, retrain, provided, device, cleanup, progress
        )
    return receipt | _see_to_descendants(folder, rebuild, device, progress)


def _requested(users: Any, users_file: str | os.PathLike[str] | None) -> frozenset[str]:
    users = users.tolist() if hasattr(users, "tolist") else users
    try:
        many = isinstance(users, Iterable) and not isinstance(users, str | bytes)
        asked = {parse_user(user) for user in (users if many else [users])}
    except ValueError as error:
        raise UserError(f"users: {error}") from error
    if users_file is not None:
        asked |= read_user_list(Path(users_file).expanduser())
    return frozenset(asked)


def _forget(
    folder: RunFolder,
    config: Config,
    asked: frozenset[str],
    erasure: Erasure,
    retrain: bool,
    provided: Provided,
    device: str | None,
    cleanup: ExitStack,
    progress: bool,
) -> dict[str, Any]:
    runs, forgotten, request = seed_folders(folder, config), folder.read_forgotten(), None
    if isinstance(config, BayesConfig):
        from trl_unlearn.api.bayes_requests import read_request

        request = read_request(
            config, runs[0], machine_for(config, cleanup, device), asked, erasure
        )
        asked = request.users
    elif erasure != Erasure():
        raise UserError("rows, method and lambda are for Bayesian runs; others take --retrain")
    users = frozenset(user for user in asked if user not in forgotten)
    counts = {"forgotten": len(users), "already_forgotten": len(asked) - len(users)}
    is_renewed = retrain and bool(lineage.outdated_by(folder))
    if not users and not is_renewed:
        configs: Sequence[Config] = config.for_each_seed()
        for each, own in zip(configs, runs, strict=True):
            require_as_checkpointed(own, each)
        return receipts.earlier_receipt(folder, forgotten.hashes_of(asked)) | counts

    if isinstance(config, Forgettable) and not is_renewed:
        unlearning = Unlearning(folder, config, provided, device, cleanup, request)
        _require_known(folder, users - set(config.exclude_users) - unlearning.knows(users))
        return unlearning.without(users, progress) | counts
    retraining = Retraining(folder, config)
    retraining.recover_demonstrations(provided, cleanup)
    _require_known(folder, users - set(config.exclude_users) - retraining.knows(users))
    if not retrain:
        raise NeedsConsentError(
            f"{folder.path} is a {config.method} run, which cannot forget but by training again: "
            + retraining.cost()
        )
    told = counts | {"was_out_of_date": is_renewed}
    return retraining.without(users, provided, device, progress) | told


def _require_known(folder: RunFolder, unknown: frozenset[str]) -> None:
    if unknown:
        named = ", ".join(map(repr, sorted(unknown)[:20]))
        more = f" and {len(unknown) - 20:,} more" * (len(unknown) > 20)
        # They look alike, so the operator would conclude that the person is not there.
        if spelt := sorted({normalize(f, u) for u in unknown for f in ("NFC", "NFD")} - unknown):
            more += f" (accents may be encoded another way in the run, as {spelt[0]!a})"
        raise UserError(f"{folder.path} has no {named}{more}; nothing has changed")


def _see_to_descendants(
    folder: RunFolder, rebuild: bool, device: str | None, progress: bool
) -> dict[str, Any]:
    """Each is rebuilt as a whole or not at all, and one that fails does not stop the others."""
    found, missing = descendants(folder)
    known, rebuilt, left = [RunFolder(folder.path.resolve()), *found], {}, {}
    for child in found:
        try:
            finish_deletion(child)  # A rebuild that was killed after its commit.
            if (links := lineage.outdated_by(child, known)) and rebuild:
                rebuilt[str(child.path)] = _rebuild(child, known, device, progress)
            elif links:
                left[str(child.path)] = f"by its {', '.join(link.key for link in links)}"
        except (UserError, RunError) as error:
            left[str(child.path)] = f"it could not be rebuilt: {error}"
    return {"rebuilt": rebuilt, "out_of_date": left, "not_found": list(map(str, missing))}


def _rebuild(
    child: RunFolder, known: Sequence[RunFolder], device: str | None, progress: bool
) -> dict[str, Any]:
    with holding(child.path, "forget") as (folder, config, _):
        return Retraining(folder, config, known).without(frozenset(), Provided(), device, progress)
