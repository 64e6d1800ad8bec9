"""Reads from a sharded run's snapshots who came to each shard, and when."""

from collections import Counter

from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import Roster
from trl_unlearn.core.state import load_state
from trl_unlearn.methods.rl.users import first_visitors
from trl_unlearn.methods.sharded.partition import roster_of
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.snapshots import Snapshots, snapshot_name, stops


class ShardHistory:
    """One seed's snapshots. A deletion may build on those at `stops`, the last being `step`."""

    def __init__(self, config: ShardedConfig, roster: Roster, seed: int, folder: RunFolder) -> None:
        self._config, self._roster, self._seed = config, roster, seed
        self.store, saved = Snapshots(folder.snapshots), folder.checkpoint
        step = load_state(saved, tensors=False)["step"] if saved.exists() else 0
        self.is_finished = step == config.steps
        self.step = step if self.is_finished else step - step % config.snapshot_every
        self.stops = stops(self.step, config.snapshot_every)

    def roster_of(self, shard: int) -> Roster:
        return roster_of(self._config, self._roster, self._seed, shard)

    def episodes_begun(self, shard: int, step: int) -> int:
        return int(self.store.load(snapshot_name(shard, step), tensors=False)["episodes_begun"])

    def people_of(self, shard: int) -> list[str]:
        """Return the user of each of the shard's episodes."""
        begun = self.episodes_begun(shard, self.step) if self.step else 0
        return first_visitors(self.roster_of(shard), begun)

    def visitors(self) -> Counter[str]:
        """Count each person's episodes. A shard with no one in it has no snapshot."""
        shards = range(self._config.unlearning.shards)
        trained = (at for at in shards if snapshot_name(at, self.step) in self.store)
        return Counter(user for shard in trained for user in self.people_of(shard))

    def records(self, shard: int, role: str) -> dict[str, Array]:
        return self.store.records(shard, self.stops, role)
