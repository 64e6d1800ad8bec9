"""Where a logged run's steps come from: its own copy, the user's file, or random play."""

import logging
from pathlib import Path

import numpy as np

from trl_unlearn.api.environments import Copies
from trl_unlearn.configs.sharded import LoggedConfig, LoggedData
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import Admits, Queue, Roster
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.spaces import Codecs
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
    data = config.data
    absent = set(config.exclude_users)

    def admits_and_notes(user: str) -> bool:
        absent.discard(user)
        return admits(user)

    if data.path is not None:
        log = read_log(
            Path(data.path).expanduser(),
            user_column=data.user_column,
            needs_users=data.user_column != LoggedData().user_column,
            admits=admits_and_notes,
            codecs=spaces.codecs if spaces else None,
            actions=data.actions,
        )
        if absent:
            logger.warning("%s has no %.200s of exclude_users", data.path, sorted(absent))
        return log
    assert spaces is not None
    logger.warning("data.path is not set, so the log is of random play in %s", config.env.id)
    with spaces.first_use("in random play"):
        log = _random_play(spaces, data.generated_episodes, config.eval.max_steps).only(admits)
    if not len(log):
        raise UserError("exclude_users leaves no one in the log")
    return log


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
