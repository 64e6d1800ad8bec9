"""The steps that a stored agent took or was given, as a log with each person's id."""

import itertools

import numpy as np

from trl_unlearn.configs.agents import AgentConfig
from trl_unlearn.configs.sharded import LoggedConfig, ShardedConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import JOINS, Log
from trl_unlearn.core.people import NOBODY, Roster, all_but, deal
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.core.state import State, load_state
from trl_unlearn.data.logs import unbroken
from trl_unlearn.methods.sharded.dataset import stored_log
from trl_unlearn.store.opening import only_seed, open_run, read_model
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.snapshots import Snapshots, stops


def steps_of_run(run: str) -> tuple[Log, Codecs]:
    """Those of its target alone, as far as its replay still holds them."""
    folder, config = open_run(run)
    if not isinstance(config, AgentConfig):
        raise UserError(f"{folder.path} is a {config.method} run, which has no steps to lend")
    folder = only_seed(folder, config)
    model = read_model(folder, tensors=False)
    if not model["step"]:
        raise UserError(f"{folder.path} has taken no step yet: `resume` trains it")
    if not folder.checkpoint.exists():
        raise UserError(f"{folder.path} has no private/ folder, which held its steps")
    codecs, config = Codecs.from_description(model["spaces"]), config.for_each_seed()[0]
    if isinstance(config, LoggedConfig):
        log = stored_log(config, folder)
        steps = {name: column for name, column in log.steps.items() if name != JOINS}
        if log.is_named is False:  # Its episodes' numbers would name the new run's people.
            return Log([], steps | {"user": np.full(len(log), NOBODY)}, False), codecs
        return Log(log.users, steps, log.is_named), codecs
    roster = Roster(config.roster, all_but(config.exclude_users, folder.read_forgotten()))
    if isinstance(config, ShardedConfig):
        return _joined(_of_shards(folder, config, model, roster)), codecs
    replay = load_state(folder.checkpoint)["job"]["target_replay"]
    records = {
        name: np.roll(ring[:, 0].numpy(), -replay["written"], 0)
        for name, ring in replay["records"].items()
    }
    return _joined([(roster, records)]), codecs


def _of_shards(
    folder: RunFolder, config: ShardedConfig, model: State, roster: Roster
) -> list[tuple[Roster, dict[str, Array]]]:
    def roster_of(shard: int) -> Roster:
        piles = config.unlearning.shards
        return roster.only(lambda user: deal(config.seed, "shard", user, piles) == shard)

    store, steps = Snapshots(folder.snapshots), stops(model["step"], config.snapshot_every)
    return [(roster_of(at), store.records(at, steps, "target")) for at in map(int, model["shards"])]


def _joined(parts: list[tuple[Roster, dict[str, Array]]]) -> Log:
    """A record's `user` is a place in its own part's queue."""
    users: dict[str, int] = {}
    for roster, records in parts:
        queue = list(itertools.islice(filter(None, roster.places()), records["user"].max() + 1))
        owners = [users.setdefault(queue[place], len(users)) for place in records["user"].tolist()]
        records["user"] = np.array(owners)
    steps = {name: np.concatenate([own[name] for _, own in parts]) for name in parts[0][1]}
    # Two shards' episodes may have the same number, but never the same owner.
    changes = np.diff(steps["episode"], prepend=0) | np.diff(steps["user"], prepend=0)
    return Log(list(users), steps | {"episode": unbroken((changes != 0).cumsum(), steps)})
