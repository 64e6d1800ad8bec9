"""Whose data a stored run holds, for the runs that forget by retraining."""

import itertools
from collections.abc import Iterator

from trl_unlearn.api.parents import source_key
from trl_unlearn.configs.agents import ActingConfig, AgentConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.configs.sharded import LoggedConfig, ShardedConfig
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import Roster, all_but, is_place_number
from trl_unlearn.core.state import load_state
from trl_unlearn.data.stored import load_log, load_preferences
from trl_unlearn.training.run_folder import RunFolder


def people_in(folder: RunFolder, config: Config, users: frozenset[str]) -> set[str]:
    """Those of `users` who have come to this seed's run, or are yet to."""
    if isinstance(config, RewardConfig):
        return _voters(folder, config, users)
    assert isinstance(config, ActingConfig | NoisyConfig)
    logged = {user for _, log in _logs(folder, config) for user in users.intersection(log.users)}
    return logged if isinstance(config, LoggedConfig) else logged | _visitors(folder, config, users)


def unowned_logs(folder: RunFolder, config: Config) -> list[str]:
    """The keys of the files that the run cannot take a person out of."""
    return [key for key, log in _logs(folder, config) if not log.users]


def _logs(folder: RunFolder, config: Config) -> Iterator[tuple[str, Log]]:
    paths = {"data.path": folder.log, "mentor.demonstrations": folder.demonstrations}
    if isinstance(config, AgentConfig):
        numbers = range(len(config.transfer.used))
        paths |= {source_key(config, number): folder.source_log(number) for number in numbers}
    return ((key, load_log(path)) for key, path in paths.items() if path.exists())


def _voters(folder: RunFolder, config: RewardConfig, users: frozenset[str]) -> set[str]:
    if config.data.path is None:
        made = config.data.generate
        return {u for u in filter(is_place_number, users) if int(u) < min(made.users, made.pairs)}
    paths = (folder.pairs(split) for split in ("train", "test"))
    return {u for p in paths if p.exists() for u in users.intersection(load_preferences(p).users)}


def _visitors(
    folder: RunFolder, config: ActingConfig | NoisyConfig, users: frozenset[str]
) -> set[str]:
    if config.roster is not None:
        return set(users.intersection(config.roster))
    if isinstance(config, ShardedConfig | NoisyConfig) or not folder.read_summary()["finished"]:
        return set(filter(is_place_number, users))
    lane = load_state(folder.checkpoint, tensors=False)["job"]["target"]["lanes"]["0"]
    roster = Roster(None, all_but(config.exclude_users, folder.read_forgotten()))
    begun = lane["episode"] + ("return" in lane)
    return set(users.intersection(itertools.islice(filter(None, roster.places()), begun)))
