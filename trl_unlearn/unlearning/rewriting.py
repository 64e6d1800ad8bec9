"""Rewrites a stored run in one transaction, for the commands that change its training data."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.people import Forgotten
from trl_unlearn.methods.base import Revised, StoredRun
from trl_unlearn.methods.lookup import method_of
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.hparams import write_hparams
from trl_unlearn.store.mean_curves import MeanCurves
from trl_unlearn.store.mentions import unnamed
from trl_unlearn.store.opening import open_run, parent_run, seed_folders, summarise_seeds
from trl_unlearn.store.run_configs import save_config
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.sweep_folder import swept_keys
from trl_unlearn.store.transaction import Transaction, require_no_links
from trl_unlearn.training.devices import select_device
from trl_unlearn.training.runner import Runner, train_through


@contextmanager
def locked_run(
    run: str | os.PathLike[str], command: str, user_objects: UserObjects
) -> Iterator[tuple[StoredRun[Any], ExitStack]]:
    """Open and lock a run and its seeds. Any error is extended to say what state they are in."""
    folder, _ = open_run(run)
    folder.require_no_export()
    if parent := parent_run(folder):
        raise UserError(
            f"{folder.path} is one seed of {parent.path}: {command} there, in all of them"
        )
    with ExitStack() as cleanup:
        try:
            cleanup.enter_context(folder.locked())
            Transaction(folder).settle()
            _, config = open_run(folder.path)  # Again, now that no one else can change it.
            require_no_links(folder, runs := seed_folders(folder, config))
            for own in runs if config.seeds else ():
                if folder.summary.exists() and not own.config.exists():
                    raise UserError(
                        f"{own.path} is missing: move it back, or `resume` trains it again"
                    )
                cleanup.enter_context(own.locked())
            yield StoredRun(folder, config, user_objects), cleanup
        except BaseException as error:
            if Transaction(folder).is_committed:
                outcome = f"the next command on {folder.path} finishes the change"
            else:
                outcome = f"nothing in {folder.path} has changed: run `{command}` again"
            if isinstance(error, OSError | RunError):
                raise RunError(f"{error}; {outcome}") from error
            if not isinstance(error, UserError):
                error.add_note(outcome)
            raise


@contextmanager
def rewriting_without(
    run: StoredRun[Any], forgotten: Forgotten, kept: Collection[Path] = ()
) -> Iterator[RunFolder]:
    """Do as `rewriting`, with every mention of a `forgotten` user removed from the config."""
    config = method_of(run.config).config_without(run, forgotten)
    with rewriting(run.folder, unnamed(config, forgotten), forgotten, kept) as staged:
        yield staged


@contextmanager
def rewriting(
    folder: RunFolder, config: RunConfig, forgotten: Forgotten, kept: Collection[Path] = ()
) -> Iterator[RunFolder]:
    """Yield a staging folder with `config`. Its files then replace the run's, except `kept`."""
    transaction = Transaction(folder)
    staged, configs = transaction.staged, config.for_each_seed()
    try:
        transaction.begin()
        each_seeds = dict(zip(seed_folders(staged, config), configs, strict=True))
        for own, own_config in ({staged: config} | each_seeds).items():
            own.path.mkdir(exist_ok=True)
            save_config(own, own_config)
            own.write_forgotten(forgotten)
        yield staged
        write_hparams(staged, config, swept_keys(folder))
        if config.seeds:
            MeanCurves(staged, list(each_seeds)).update()
        summarise_seeds(staged, config)
        transaction.commit([folder, *seed_folders(folder, config)], kept)
    finally:
        if not transaction.is_committed:
            transaction.discard()
    transaction.finish()


def write_revised(
    staged: RunFolder, revised: Sequence[Revised], device: str | None, progress: bool
) -> None:
    """Write each revised seed. Speed is not logged: the work skipped could identify a user."""
    run = StoredRun(*open_run(staged.path))
    method = method_of(run.config)
    for seed, each in zip(run.seeds(), revised, strict=True):
        with ExitStack() as cleanup:
            setup = each.setup._replace(schedule=replace(each.setup.schedule, is_timed=False))
            used = select_device(seed.config, cleanup, device)
            runner = Runner([seed.config], setup, used, method.personal_parts, method.tags)
            train_through(runner, [seed.folder], each.step, progress)
