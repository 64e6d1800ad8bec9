"""Opens a sharded run's environments and data, and deals its people among the shards."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trl_unlearn.configs.sharded import LoggedConfig, ShardedConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import Roster, deal
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.core.state import State
from trl_unlearn.data.slices import Share, deal_log
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.off_policy.algorithms import algorithm_named, describe_model
from trl_unlearn.methods.off_policy.pretraining import SharedStart
from trl_unlearn.methods.rl.environments import Targets, open_targets
from trl_unlearn.methods.rl.online import require_people
from trl_unlearn.methods.rl.sources import (
    OpenSource,
    open_sources,
    sampled_sources,
    source_environments,
)
from trl_unlearn.methods.rl.supervision import Supervision
from trl_unlearn.methods.sharded.dataset import find_log, spaces_of
from trl_unlearn.training.update_schedule import UpdateSchedule


def shard_seed(seed: int, number: int) -> int:
    return derive_seed(seed, "member", number)


def shard_of(config: ShardedConfig, seed: int, user: str) -> int:
    return deal(seed, "shard", user, config.unlearning.shards)


def roster_of(config: ShardedConfig, roster: Roster, seed: int, shard: int) -> Roster:
    """Return the roster with only the people of one shard."""
    return roster.only(lambda user: shard_of(config, seed, user) == shard)


@dataclass(frozen=True)
class Sharding:
    """All that a sharded run learns from, and each shard's share of it.

    `log` is None for a run that acts. `targets` is None for a log with no environment, and
    `env_codecs` is None if no source is an environment either.
    """

    context: Context[ShardedConfig]
    roster: Roster
    targets: Targets | None
    env_codecs: Codecs | None
    log: Log | None
    sources: Sequence[OpenSource]
    start: SharedStart | None
    _shares: dict[tuple[int, int | None], dict[int, Share]] = field(
        default_factory=dict, init=False
    )

    @classmethod
    def open(cls, context: Context[Any]) -> "Sharding":
        config = context.config
        roster = require_people(Roster(config.roster, context.user_filter))
        targets = None if config.env.id is None else open_targets(context)
        own = targets.own if targets else None
        environments = source_environments(context, own)
        first, log = own or next(iter(environments.values()), None), None
        env_codecs = first.codecs if first else None
        if env_codecs:
            describe_model(config, env_codecs)  # It refuses the spaces before any log is made.
        if isinstance(config, LoggedConfig):
            log = find_log(config, context.user_filter, first, context.folder)
        codecs = env_codecs or spaces_of(log, config.value_of("data.actions"))
        sources = open_sources(context, environments, own, codecs, log)
        start = SharedStart(context, codecs, sources) if config.transfer.has_start else None
        if config.has_start and (start.has_people if start else sources[0].people):
            raise UserError(
                "every shard would start from what people did, and could not forget them: "
                "pretrain on a first source that is an environment, or a file without user ids"
            )
        return cls(context, roster, targets, env_codecs, log, sources, start)

    def without(self, users: frozenset[str]) -> "Sharding":
        def stays(user: str) -> bool:
            return user not in users

        roster = require_people(self.roster.only(stays))
        sources = [each.only(stays) for each in self.sources]
        log = self.log and self.log.only(stays)
        if log is not None and not len(log):
            raise UserError("no one would be left in the log: delete the run's folder instead")
        return replace(self, roster=roster, log=log, sources=sources)

    def grown(self, log: Log, config: ShardedConfig) -> "Sharding":
        """Return it with a longer config and log. The new rows must fit the same spaces."""
        return replace(self, context=replace(self.context, config=config), log=log)

    @property
    def config(self) -> ShardedConfig:
        return self.context.config

    @functools.cached_property
    def codecs(self) -> Codecs:
        return self.env_codecs or spaces_of(self.log, self.config.value_of("data.actions"))

    @property
    def description(self) -> State:
        """The model's description. Without `standardise`, a log alone is scaled plainly."""
        config, is_numeric = self.config, self.codecs.observations.is_numeric
        scaled = config.value_of("data.standardise") and config.transfer.mode == "none"
        is_plain = bool(scaled and is_numeric and not config.standardise)
        return describe_model(config, self.codecs) | {"standardised": is_plain}

    @property
    def sampled(self) -> Sequence[OpenSource]:
        return sampled_sources(self.config, self.sources)

    @functools.cached_property
    def schedule(self) -> UpdateSchedule:
        return algorithm_named(self.config.algorithm).schedule(self.config, self.codecs)

    @property
    def capacity(self) -> int:
        """The steps in a shard's replay, which must still have all since the last snapshot."""
        config = self.config
        least = config.shard_steps(config.snapshot_every) + 1
        return min(max(self.schedule.buffer_size, least), config.shard_steps(config.steps))

    def shards_context(self, shards: Sequence[tuple[int, int]]) -> Context[Any]:
        """Return the context whose members are these pairs of a run's seed and a shard."""
        return replace(self.context, seeds=[shard_seed(*shard) for shard in shards])

    def supervision(self, shards: Sequence[tuple[int, int]]) -> Supervision | None:
        """Open any mentor for these pairs of a seed and a shard. Each has answers of its own."""
        config = self.config
        if not config.mentor.is_given:
            return None
        assert self.targets is not None
        people = [(self.roster_of(seed, number), seed) for seed, number in shards]
        steps = config.shard_steps(config.planned_steps)
        return Supervision(self.shards_context(shards), people, steps, self.targets)

    def roster_of(self, seed: int, shard: int) -> Roster:
        return roster_of(self.config, self.roster, seed, shard)

    def logs_of_people(self) -> dict[int | None, Log]:
        """Return the logs that have ids, by the number of the source. None is the target."""
        logs = {None: self.log} | {each.number: each.experience for each in self.sampled}
        return {key: log for key, log in logs.items() if isinstance(log, Log) and log.users}

    def shares(self, seed: int, source: int | None = None) -> dict[int, Share]:
        """Return each shard's rows of a log. A person has the same shard in every log."""
        if (seed, source) not in self._shares:
            counts = self.config.unlearning.shards, self.config.slices
            self._shares[seed, source] = deal_log(self.logs_of_people()[source], seed, *counts)
        return self._shares[seed, source]

    def shards(self, seed: int) -> list[int]:
        """Return the numbers of the shards that have anyone in them."""
        if self.log is not None:
            return list(self.shares(seed))
        if self.roster.listed is None:
            return list(range(self.config.unlearning.shards))
        people = (user for user in self.roster.listed if user and self.roster.user_filter(user))
        return sorted({shard_of(self.config, seed, user) for user in people})
