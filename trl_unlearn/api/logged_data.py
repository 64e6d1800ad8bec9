"""Where a logged run's steps come from: its own copy, the user's file, or random play."""

import logging
from pathlib import Path

import numpy as np

from trl_unlearn.api.environments import Copies
from trl_unlearn.configs.sharded import Added, LoggedConfig, LoggedData
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import Admits, Queue, Roster
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.spaces import MAX_ACTIONS, Codecs
from trl_unlearn.data.ids import check_ids
from trl_unlearn.data.logs import read_log
from trl_unlearn.data.stored import load_log
from trl_unlearn.training.lane import Lane, Step
from trl_unlearn.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def find_log(
    config: LoggedConfig, admits: Admits, spaces: Copies | None, folder: RunFolder | None
) -> Log:
    """Once a run has its copy, the user's file is never read again."""
    if folder and folder.log.exists():
        return load_log(folder.log)
    if folder and folder.model.exists():
        raise UserError(f"{folder.log} is missing")
    absent = set(config.exclude_users)

    def admits_and_notes(user: str) -> bool:
        absent.discard(user)
        return admits(user)

    # The first batch may be left with no one, as long as a later one is not.
    log = _first_batch(
        config, (lambda _user: True) if config.data.added else admits_and_notes, spaces
    )
    for added in config.data.added:
        codecs = spaces.codecs if spaces else spaces_of(log, config.data.actions or MAX_ACTIONS)
        log = with_batch(log, read_batch(config, added, codecs), config, added)
    if config.data.added and not len(log := log.only(admits_and_notes)):
        raise UserError("exclude_users leaves no one in the log")
    if absent and config.data.path is not None:
        logger.warning("%s has no %.200s of exclude_users", config.data.path, sorted(absent))
    return log


def _first_batch(config: LoggedConfig, admits: Admits, spaces: Copies | None) -> Log:
    data = config.data
    if data.path is not None:
        return read_log(
            Path(data.path).expanduser(),
            user_column=data.user_column,
            needs_users=data.user_column != LoggedData().user_column,
            admits=admits,
            codecs=spaces.codecs if spaces else None,
            actions=data.actions,
        )
    assert spaces is not None
    logger.warning("data.path is not set, so the log is of random play in %s", config.env.id)
    with spaces.first_use("in random play"):
        log = _random_play(spaces, data.generated_episodes, config.eval.max_steps).only(admits)
    if not len(log):
        raise UserError("exclude_users leaves no one in the log")
    return log


def read_batch(config: LoggedConfig, added: Added, codecs: Codecs) -> Log:
    """Everyone's. It needs ids, since episodes counted from 0 would name the earlier people."""
    return read_log(
        Path(added.path).expanduser(),
        user_column=config.data.user_column,
        needs_users=True,
        admits=lambda _user: True,
        codecs=codecs,
    )


def with_batch(log: Log, batch: Log, config: LoggedConfig, added: Added) -> Log:
    joined = log.followed_by(batch, config.round_at(added.step))
    check_ids(f"{added.path}, with the earlier episodes,", set(joined.users))
    return joined


def _random_play(copies: Copies, episodes: int, max_steps: int) -> Log:
    """It does not depend on the run's seed, any more than a file does."""
    rng, queue = generator(0, "generated log"), Queue(Roster(None, lambda _user: True), 0)
    lane, played = Lane(copies.make(), copies.codecs, queue, "env"), []
    for _ in range(episodes):
        for _ in range(max_steps):
            record, finished = lane.step(int(rng.integers(copies.codecs.actions.count)))
            played.append(record)
            if finished:
                break
        else:
            raise RunError("an episode does not end within eval.max_steps")
    steps = dict(zip(Step._fields, map(np.array, zip(*played, strict=True)), strict=True))
    steps["reward"] = steps["reward"].astype(np.float32)
    return Log([str(user) for user in range(episodes)], steps)


def spaces_of(log: Log, actions: int | None) -> Codecs:
    width, count = log.steps["observation"].shape[1], actions or int(log.steps["action"].max()) + 1
    return Codecs.from_description(
        {
            "observations": {"type": "Box", "shape": [width], "bytes": False, "scale": 1},
            "actions": {"type": "Discrete", "n": count, "start": 0},
        }
    )
