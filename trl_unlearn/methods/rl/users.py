"""Lists whose records a stored run holds, file by file."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trl_unlearn.configs.agents import ActingConfig, AgentConfig
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.configs.sharded import LoggedConfig, ShardedConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import JOINS, Log
from trl_unlearn.core.people import Forgotten, Roster, all_but, deal, is_place_number
from trl_unlearn.core.state import load_state
from trl_unlearn.data.demonstrations import count_demonstrations
from trl_unlearn.data.ledger import ids_like, is_hashed
from trl_unlearn.data.stored import load_log, load_table
from trl_unlearn.methods.reward.data import stored_pairs
from trl_unlearn.methods.sharded.dataset import find_log, stored_log
from trl_unlearn.store import lineage
from trl_unlearn.store.opening import open_run, seed_folders
from trl_unlearn.store.parents import source_key
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.snapshots import Snapshots, snapshot_name

# Stands for an id that a run without rows knows only by its hash. No real id is empty.
UNREADABLE = ""


class UserFile(NamedTuple):
    """One of a run's files, or its roster, with the number of records under each id.

    `is_named` is False if the file had no ids, and None if that is not known. The `records` are
    then by the number of each `unit`, or empty where no request can reach the rows.
    """

    key: str
    records: Counter[str]
    is_named: bool | None = True
    unit: str = "row"


def holdings(folder: RunFolder, config: Config, asked: frozenset[str]) -> Iterator[UserFile]:
    """List one seed's files. Ids that are hashed or generated appear only if like those `asked`."""
    if isinstance(config, BayesConfig):
        yield from _tables(folder, config, asked)
    elif isinstance(config, RewardConfig):
        yield from _votes(folder, config, asked)
    else:
        yield from _logs(folder, config)


def _splits(config: BayesConfig | RewardConfig) -> dict[str, str]:
    keys = {"train": "data.path", "test": "data.test_path"}
    return {"train": keys["train"]} if config.data.path and not config.data.test_path else keys


def _require_a_copy(folder: RunFolder, path: Path) -> None:
    if not path.exists() and not folder.model.exists():
        raise UserError(f"{folder.path} has no checkpoint yet: `resume` it first")


def _tables(folder: RunFolder, config: BayesConfig, asked: frozenset[str]) -> Iterator[UserFile]:
    for split, key in _splits(config).items():
        _require_a_copy(folder, folder.rows(split))
        table = load_table(folder.rows(split))
        users = ids_like(table, asked) if is_hashed(table) else table.users
        records = Counter(user or UNREADABLE for user in users)
        if table.is_named or split == "train":
            yield UserFile(key, records, table.is_named or config.data.path is None)
        elif config.data.path is not None:
            yield UserFile(key, Counter(), False)


def _votes(folder: RunFolder, config: RewardConfig, asked: frozenset[str]) -> Iterator[UserFile]:
    for split, key in _splits(config).items():
        if (config.data.path if split == "train" else config.data.test_path) is None:
            how = config.data.generate
            pairs = how.pairs if split == "train" else max(1, how.pairs // 4)
            votes = {
                u: len(range(int(u), pairs, how.users)) for u in filter(is_place_number, asked)
            }
            yield UserFile(
                key, Counter({u: n for u, n in votes.items() if int(u) < how.users and n})
            )
        else:
            _require_a_copy(folder, folder.pairs(split))
            held = stored_pairs(config, split, folder)
            owners = held.owners if held.is_named or split == "train" else ()
            yield UserFile(key, Counter(owners), held.is_named)


def _logs(folder: RunFolder, config: Config) -> Iterator[UserFile]:
    if isinstance(config, LoggedConfig) and (config.data.path or folder.log.exists()):
        if folder.log.exists() or folder.model.exists():
            log = stored_log(config, folder)
        else:
            log = find_log(config, all_but(config.exclude_users, Forgotten()), None, None)
        if log.is_named or JOINS not in log.steps:
            yield _of_log("data.path", log, log.is_named)
        else:
            yield _of_log("data.path", log.take(log.steps[JOINS] == 0), log.is_named)
            yield _of_log("data.added", log.take(log.steps[JOINS] > 0), True)
    if folder.demonstrations.exists():
        shown = load_log(folder.demonstrations)
        yield _of_log("mentor.demonstrations", shown, bool(shown.users))
    elif isinstance(config, ActingConfig) and (mentor := config.mentor).demonstrations:
        # The run has no copy yet, or is too old to have one.
        rows = count_demonstrations(Path(mentor.demonstrations).expanduser(), mentor.user_column)
        yield UserFile("mentor.demonstrations", rows, bool(rows))
    if isinstance(config, AgentConfig):
        for number, source in enumerate(config.transfer.used.values()):
            if folder.source_log(number).exists():
                log = load_log(folder.source_log(number))
                is_named = log.is_named if source.run and log.users else bool(log.users)
                if is_named is None and _lender_has_ids(folder, config, number):
                    is_named = True
                yield _of_log(source_key(config, number), log, is_named)


def _of_log(key: str, log: Log, is_named: bool | None) -> UserFile:
    rows = np.bincount(log.steps["user"]).tolist() if log.users else []
    return UserFile(key, Counter(dict(zip(log.users, rows, strict=True))), is_named, "episode")


def _lender_has_ids(folder: RunFolder, config: Config, number: int) -> bool:
    """Ask the run that a source was taken from, if it is still there."""
    try:
        config = lineage.located(config, folder)
        assert isinstance(config, AgentConfig)
        source = list(config.transfer.used.values())[number]
        lender, theirs = open_run(str(source.run))
        own = seed_folders(lender, theirs)[0]
        return not isinstance(theirs, LoggedConfig) or bool(stored_log(theirs, own).is_named)
    except UserError:
        return False


def visits(folder: RunFolder, config: ActingConfig | NoisyConfig) -> Counter[str]:
    """Count the episodes that each person has begun in one seed's environment."""
    if isinstance(config, LoggedConfig) or not folder.checkpoint.exists():
        return Counter()
    roster = Roster(config.roster, all_but(config.exclude_users, folder.read_forgotten()))
    saved = load_state(folder.checkpoint, tensors=False)
    if isinstance(config, NoisyConfig):  # Its empty places use up their episodes.
        played = saved["step"] // config.planner.horizon
        return Counter(filter(None, itertools.islice(roster.places(), played)))
    if not isinstance(config, ShardedConfig):
        lane = saved["job"]["target"]["lanes"]["0"]
        return _first(roster, lane["episode"] + ("return" in lane))
    step, piles, store = saved["step"], config.unlearning.shards, Snapshots(folder.snapshots)
    step -= 0 if step == config.steps else step % config.snapshot_every

    def roster_of(shard: int) -> Roster:
        return roster.only(lambda user: deal(config.seed, "shard", user, piles) == shard)

    counts = Counter[str]()
    for shard in range(piles):
        if (name := snapshot_name(shard, step)) in store:
            counts.update(
                _first(roster_of(shard), store.load(name, tensors=False)["episodes_begun"])
            )
    return counts


def _first(roster: Roster, episodes: int) -> Counter[str]:
    return Counter(itertools.islice(filter(None, roster.places()), episodes))
