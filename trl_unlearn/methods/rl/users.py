"""Lists whose records a stored agent holds, and copies them for retraining."""

import itertools
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.transfer import SourceSection
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import Forgotten, Roster, all_but, is_place_number
from trl_unlearn.core.spellings import likeness
from trl_unlearn.core.state import State
from trl_unlearn.data.demonstrations import count_demonstrations
from trl_unlearn.data.ids import check_ids, require_none_passed_over
from trl_unlearn.data.stored import load_log, save_log
from trl_unlearn.methods.base import Context, InputCopy, StoredRun, UserFile
from trl_unlearn.methods.lookup import has_ids
from trl_unlearn.store import lineage
from trl_unlearn.store.opening import open_run, require_file


def check_roster(context: Context[Any]) -> None:
    """Check a new run's roster, or simulated people, against those whom it must keep out."""
    config = context.config
    if not context.checks_ids:
        return
    if config.roster is None:
        places = set(filter(is_place_number, map(likeness, config.exclude_users)))
        require_none_passed_over("the queue", places, all_but(config.exclude_users, Forgotten()))
    else:
        check_ids("roster", people := set(filter(None, config.roster)))
        require_none_passed_over("roster", people, context.user_filter)


def logged_users(run: StoredRun[Any]) -> Iterator[UserFile]:
    """List the people in an agent's demonstrations and logged sources."""
    folder, config = run.folder, run.config
    if folder.demonstrations.exists():
        shown = load_log(folder.demonstrations)
        yield users_of_log("mentor.demonstrations", shown, bool(shown.users))
    elif path := config.value_of("mentor.demonstrations"):
        # The run has no copy yet, or is too old to have one.
        keys = config.mentor
        rows = count_demonstrations(
            keys.table(path, "mentor"), keys.user_column, keys.log_keys("mentor")
        )
        yield UserFile("mentor.demonstrations", rows, bool(rows))
    for number, source in enumerate(_sources(config)):
        if folder.source_log(number).exists():
            log = load_log(folder.source_log(number))
            is_named = log.is_named if source.run and log.users else bool(log.users)
            if is_named is None and _lender_has_ids(run, number):
                is_named = True
            yield users_of_log(config.source_key(number), log, is_named)


def _sources(config: RunConfig) -> list[SourceSection]:
    return list((config.value_of("transfer.used") or {}).values())


def users_of_log(key: str, log: Log, is_named: bool | None) -> UserFile:
    rows = np.bincount(log.steps["user"], minlength=len(log.users)).tolist() if log.users else []
    return UserFile(key, Counter(dict(zip(log.users, rows, strict=True))), is_named, "episode")


def _lender_has_ids(run: StoredRun[Any], number: int) -> bool:
    """Ask the run that a source was taken from, if it is still there."""
    try:
        source = _sources(lineage.located(run.config, run.folder))[number]
        return bool(has_ids(*open_run(str(source.run))))
    except UserError:
        return False


def episodes_begun(job: State) -> list[int]:
    """Count each copy's episodes in one member's saved state, with any that is under way."""
    lanes = job["target"]["lanes"]
    return [lanes[str(at)]["episode"] + ("return" in lanes[str(at)]) for at in range(len(lanes))]


def visitors_so_far(roster: Roster, job: State) -> Counter[str]:
    """Count each person's episodes in one member's saved state."""
    begun = episodes_begun(job)
    queue, copies = first_visitors(roster, max(begun) * len(begun)), len(begun)
    return Counter(user for at, count in enumerate(begun) for user in queue[at::copies][:count])


def first_visitors(roster: Roster, episodes: int) -> list[str]:
    """Return the user of each of a roster's first episodes."""
    return list(itertools.islice(filter(None, roster.places()), episodes))


def copy_agent_inputs(run: StoredRun[Any], to: InputCopy) -> None:
    """Copy an agent's logs and start. The rest is taken afresh from its parents."""
    old, new, config = run.folder, to.folder, run.config
    logs = {old.log: new.log, old.demonstrations: new.demonstrations}
    for number, source in enumerate(_sources(config)):
        if source.is_logged and f"{config.source_key(number)}.run" not in to.stale:
            logs[require_file(old.source_log(number))] = new.source_log(number)
    for path in filter(Path.exists, logs):
        if not len(rest := load_log(path).only(to.user_filter)):
            raise UserError(
                f"no one would be left in {path}: delete the run, or train without that"
            )
        save_log(logs[path], rest)
    if old.start.exists() and _start_holds(run, to.stale):
        shutil.copyfile(old.start, new.start)


def _start_holds(run: StoredRun[Any], stale: Collection[str]) -> bool:
    """Return whether the start may stay. Its own may have learned from a source's reward model."""
    if "transfer.start" in run.config.parent_runs():
        return "transfer.start" not in stale
    return not stale and not lineage.start_has_people(run.folder)
