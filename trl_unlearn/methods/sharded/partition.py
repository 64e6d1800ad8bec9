"""What a sharded run is made of: its environments, its people, and each shard's share of them."""

import copy
import functools
from collections.abc import Sequence

from trl_unlearn.configs.sharded import LoggedConfig, ShardedConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import Roster, deal
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.core.state import State
from trl_unlearn.data.slices import Share, deal_log
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.off_policy.pretraining import Pretraining, SharedStart
from trl_unlearn.methods.rl.experience import ExperienceBuilder
from trl_unlearn.methods.rl.learned_reward import open_targets
from trl_unlearn.methods.rl.networks import describe_model
from trl_unlearn.methods.rl.online import require_people
from trl_unlearn.methods.rl.sources import OpenSource, open_sources, source_environments
from trl_unlearn.methods.rl.supervision import Supervision
from trl_unlearn.methods.sharded.dataset import find_log, spaces_of


def shard_seed(seed: int, number: int) -> int:
    return derive_seed(seed, "member", number)


class Sharding:
    """`log` is None for a run that acts. `targets` is None for a log with no environment."""

    def __init__(self, context: Context[ShardedConfig]) -> None:
        config, user_objects, folder = context.config, context.user_objects, context.folder
        user_filter, device, cleanup = context.user_filter, context.device, context.cleanup
        self.config, self.user_objects, self.device = config, user_objects, device
        self.roster = require_people(Roster(config.roster, user_filter))
        self.targets = None
        if config.env.id is not None:
            self.targets = open_targets(config, user_objects, cleanup)
        environments = source_environments(config, user_objects, self.targets, cleanup)
        self._spaces = self.targets or next(iter(environments.values()), None)
        self.log: Log | None = None
        if isinstance(config, LoggedConfig):
            self.log = find_log(config, user_filter, self._spaces, folder)
        self.sources = open_sources(
            config, environments, self.targets, self.codecs, user_filter, folder, self.log
        )
        self.start = None
        if config.transfer.has_start:
            self.start = SharedStart(config, self.pretraining, self.sources, folder)
        if config.has_start and (self.start.has_people if self.start else self.sources[0].people):
            raise UserError(
                "every shard would start from what people did, and could not forget them: "
                "pretrain on a first source that is an environment, or a file without user ids"
            )
        self._shares: dict[tuple[int, int | None], dict[int, Share]] = {}

    def without(self, users: frozenset[str]) -> "Sharding":
        rest = copy.copy(self)
        rest.__dict__.pop("codecs", None)
        rest.roster = require_people(self.roster.only(lambda user: user not in users))
        rest.sources = [each.only(lambda user: user not in users) for each in self.sources]
        rest.log, rest._shares = self.log and self.log.only(lambda user: user not in users), {}
        if rest.log is not None and not len(rest.log):
            raise UserError("no one would be left in the log: delete the run's folder instead")
        return rest

    def grown(self, log: Log, config: ShardedConfig) -> "Sharding":
        """With more rows, which fit the same spaces."""
        more = copy.copy(self)
        more.log, more.config, more._shares = log, config, {}
        return more

    @functools.cached_property
    def codecs(self) -> Codecs:
        if self._spaces:
            return self._spaces.codecs
        assert self.log is not None
        assert isinstance(self.config, LoggedConfig)
        return spaces_of(self.log, self.config.data.actions)

    @property
    def description(self) -> State:
        """A source is read unscaled when it is pretrained on, so a run with one is not scaled."""
        is_numeric, config = self.codecs.observations.is_numeric, self.config
        asked = isinstance(config, LoggedConfig) and config.data.standardise
        scaled = asked and is_numeric and config.transfer.mode == "none"
        return describe_model(config, self.codecs) | {"standardised": scaled}

    @property
    def sampled(self) -> list[OpenSource]:
        """The sources that the shards go on learning from."""
        return [] if self.config.transfer.mode == "finetune" else self.sources

    @property
    def pretraining(self) -> Pretraining:
        return Pretraining(self.config, self.description, self.user_objects, self.device)

    @property
    def builder(self) -> ExperienceBuilder:
        config = self.config
        # A snapshot takes its new records from replay, which must therefore still have them all.
        least = config.shard_steps(config.snapshot_every) + 1
        capacity = min(max(config.dqn.buffer_size, least), config.shard_steps(config.steps))
        planned = config.shard_steps(config.planned_steps)
        return ExperienceBuilder(config, self.codecs, self.device, planned, capacity)

    def supervision(self, shards: Sequence[tuple[int, int]]) -> Supervision | None:
        """For these pairs of a seed and a shard. Each has a gate and answers of its own."""
        config = self.config
        if not config.mentor.is_given:
            return None
        assert self.targets is not None
        seeds = [shard_seed(*shard) for shard in shards]
        people = [(self.roster_of(seed, number), seed) for seed, number in shards]
        steps = config.shard_steps(config.planned_steps)
        return Supervision(config, seeds, people, steps, self.user_objects, self.targets)

    def shard_of(self, seed: int, user: str) -> int:
        return deal(seed, "shard", user, self.config.unlearning.shards)

    def roster_of(self, seed: int, shard: int) -> Roster:
        return self.roster.only(lambda user: self.shard_of(seed, user) == shard)

    def logs_of_people(self) -> dict[int | None, Log]:
        """By the number of the source. None is the target."""
        logs = {None: self.log} | {each.number: each.experience for each in self.sampled}
        return {key: log for key, log in logs.items() if isinstance(log, Log) and log.users}

    def shares(self, seed: int, source: int | None = None) -> dict[int, Share]:
        """A person's rows, from whichever log, go to their one shard."""
        if (seed, source) not in self._shares:
            piles = self.config.unlearning.shards, self.config.slices
            self._shares[seed, source] = deal_log(self.logs_of_people()[source], seed, *piles)
        return self._shares[seed, source]

    def shards(self, seed: int) -> list[int]:
        """Those with anyone in them."""
        if self.log is not None:
            return list(self.shares(seed))
        if self.roster.listed is None:
            return list(range(self.config.unlearning.shards))
        people = (user for user in self.roster.listed if user and self.roster.user_filter(user))
        return sorted({self.shard_of(seed, user) for user in people})
