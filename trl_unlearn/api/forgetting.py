"""`forget`."""

import dataclasses
import hashlib
import json
import math
import os
import secrets
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trl_unlearn.api import receipts
from trl_unlearn.api.cohort import Cohort, machine_for
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.revisions import Erasure, Revised, Revision
from trl_unlearn.api.runs import (
    open_run,
    parent_run,
    require_as_checkpointed,
    seed_folders,
    summarise_seeds,
)
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.loading import Config, to_yaml
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.files import write_text
from trl_unlearn.core.people import Forgotten, all_but, parse_user
from trl_unlearn.data.user_lists import read_user_list
from trl_unlearn.training.run_folder import RunFolder
from trl_unlearn.training.transaction import Transaction, require_no_links

if TYPE_CHECKING:
    from trl_unlearn.api.bayes_requests import Request

Forgettable = BayesConfig | ShardedConfig | NoisyConfig


def forget(
    run: str | os.PathLike[str],
    users: str | int | Iterable[str | int] = (),
    *,
    users_file: str | os.PathLike[str] | None = None,
    rows: str | os.PathLike[str] | None = None,
    method: str = "auto",
    threshold: float | None = None,
    device: str | None = None,
    env: Any = None,
    source: Any = None,
    network: Any = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Leave the run as if these people had never come, and return the receipt.

    It also has `receipt`, the file's path, and the counts `forgotten` and `already_forgotten`. For
    a noisy run it has `episodes_replayed`, which depends on the deleted data and is not stored.

    A Bayesian run also takes the people's `rows` as a file, a `method`, and its lambda as
    `threshold`.
    """
    asked, provided = _requested(users, users_file), Provided(env, source, network)
    if not asked and rows is None:
        raise UserError("name someone to forget, with --user, --users-file or --rows")
    folder, _ = open_run(run)
    if parent := parent_run(folder):
        raise UserError(f"{folder.path} is one seed of {parent.path}: forget there, in all of them")
    with ExitStack() as cleanup:
        try:
            cleanup.enter_context(folder.locked())
            return _forget(
                folder, asked, Erasure(rows, method, threshold), provided, device, cleanup, progress
            )
        except BaseException as error:
            transaction = Transaction(folder)
            if transaction.is_committed:
                outcome = f"the next command on {folder.path} finishes the deletion"
            else:
                outcome = f"nothing in {folder.path} has changed: run `forget` again"
            if isinstance(error, OSError | RunError):
                raise RunError(f"{error}; {outcome}") from error
            if not isinstance(error, UserError):
                error.add_note(outcome)
            raise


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
    asked: frozenset[str],
    erasure: Erasure,
    provided: Provided,
    device: str | None,
    cleanup: ExitStack,
    progress: bool,
) -> dict[str, Any]:
    _, config = open_run(folder.path)  # Again, now that no one else can change it.
    if not isinstance(config, Forgettable):
        raise UserError(
            f"{folder.path} is a {config.method} run, which cannot forget: train it again with "
            "exclude_users, or use one of the exact_ or bayes_ configs"
        )
    provided.require_named_in(config)
    runs = seed_folders(folder, config)
    require_no_links(folder, runs)
    for own in runs if config.seeds else ():
        cleanup.enter_context(own.locked())
    forgotten, request, after = folder.read_forgotten(), None, config
    if isinstance(config, BayesConfig):
        from trl_unlearn.api.bayes_requests import read_request, with_its_task

        request = read_request(
            config, runs[0], machine_for(config, cleanup, device), asked, erasure
        )
        asked, after = request.users, with_its_task(config, runs[0])
    elif erasure != Erasure():
        raise UserError("rows, method and lambda are for Bayesian runs")
    users = frozenset(user for user in asked if user not in forgotten)
    counts = {"forgotten": len(users), "already_forgotten": len(asked) - len(users)}
    configs: Sequence[Forgettable] = config.for_each_seed()
    if not users:
        for each, own in zip(configs, runs, strict=True):
            require_as_checkpointed(own, each)
        return receipts.earlier_receipt(folder, list(map(forgotten.hash_of, asked))) | counts

    revisions = [
        open_revision(each, own, provided, forgotten, device, cleanup, request)
        for each, own in zip(configs, runs, strict=True)
    ]
    known = set(config.exclude_users).union(*(each.knows(users) for each in revisions))
    if unknown := sorted(users - known):
        named = ", ".join(map(repr, unknown[:20])) + (
            f" and {len(unknown) - 20:,} more" * (len(unknown) > 20)
        )
        raise UserError(f"{folder.path} has no {named}; nothing has changed")

    # A Bayesian model knows for itself what earlier deletions left in it.
    replays_alike = request is not None or (
        receipts.all_exact(folder) and all(each.replays_alike(users) for each in revisions)
    )
    secret = _coin_secret(folder) if isinstance(config, NoisyConfig) else 0
    revised = [each.without(users, _coins(secret, at, users)) for at, each in enumerate(revisions)]
    all_forgotten = forgotten.adding(users)
    hashes = list(all_forgotten.hashes - forgotten.hashes)
    receipt = receipts.make_receipt(hashes, replays_alike, revisions[0].relative_to, revised)

    transaction = Transaction(folder)
    try:
        transaction.begin()
        new = _unnamed(after, users), all_forgotten
        _write_again(transaction.staged, *new, revised, device, progress)
        name = receipts.write_receipt(receipt, folder, transaction.staged)
        transaction.commit([folder, *runs], {path for each in revised for path in each.kept})
    finally:
        if not transaction.is_committed:
            transaction.discard()
    transaction.finish()
    told = receipts.totals([each.told for each in revised])
    return receipt | {"receipt": str(folder.receipts / name)} | counts | told


def open_revision(
    config: Forgettable,
    folder: RunFolder,
    provided: Provided,
    forgotten: Forgotten,
    device_name: str | None,
    cleanup: ExitStack,
    request: "Request | None" = None,
) -> Revision:
    require_as_checkpointed(folder, config)
    device, admits = (
        machine_for(config, cleanup, device_name),
        all_but(config.exclude_users, forgotten),
    )
    if isinstance(config, BayesConfig):
        from trl_unlearn.api.bayes_revision import BayesRevision

        assert request is not None
        return BayesRevision(config, provided, device, folder, request)
    if isinstance(config, NoisyConfig):
        from trl_unlearn.api.noisy_revision import NoisyRevision

        return NoisyRevision(config, provided, admits, device, cleanup, folder)
    from trl_unlearn.api.sharded_revision import ShardedRevision
    from trl_unlearn.api.sharding import Sharding

    sharding = Sharding(config, provided, admits, device, cleanup, folder)
    return ShardedRevision(sharding, config.seed, folder)


def _coin_secret(folder: RunFolder) -> int:
    """It lasts until a deletion is committed, so that one which is run again tosses the same coins.

    A replay takes longer and is likelier to be killed, and fresh coins would then favour keeping.
    """
    if not folder.coins.exists():
        folder.make_private()
        write_text(folder.coins, secrets.token_hex(32))
    return int.from_bytes(folder.coins.read_bytes())


def _coins(secret: int, member: int, users: frozenset[str]) -> np.random.Generator:
    request = hashlib.blake2b(json.dumps(sorted(users)).encode()).digest()
    return np.random.default_rng([secret, member, int.from_bytes(request)])


def _unnamed(config: Forgettable, users: frozenset[str]) -> Forgettable:
    update: dict[str, Any] = {
        "exclude_users": [user for user in config.exclude_users if user not in users]
    }
    if not isinstance(config, BayesConfig) and config.roster:
        update["roster"] = [None if user in users else user for user in config.roster]
    return config.model_copy(update=update)


def _write_again(
    staged: RunFolder,
    config: Forgettable,
    forgotten: Forgotten,
    revised: Sequence[Revised],
    device: str | None,
    progress: bool,
) -> None:
    """Speed is not logged: most of the work is skipped, and how much could tell of the person."""
    configs: Sequence[Config] = config.for_each_seed()
    runs = seed_folders(staged, config)
    for own, own_config in {staged: config, **dict(zip(runs, configs, strict=True))}.items():
        own.path.mkdir(exist_ok=True)
        write_text(own.config, to_yaml(own_config))
        own.write_forgotten(forgotten)
    for own, own_config, (setup, step, *_) in zip(runs, configs, revised, strict=True):
        once = {"is_timed": False, "checkpoint_every": 0, "checkpoint_seconds": math.inf}
        setup = setup._replace(schedule=dataclasses.replace(setup.schedule, **once))  # type: ignore[arg-type]
        with ExitStack() as cleanup:
            cohort = Cohort([own_config], setup, machine_for(own_config, cleanup, device))
            if not cohort.train([own], None, progress, until=step):
                raise RunError("it was interrupted")
    summarise_seeds(staged, config)
