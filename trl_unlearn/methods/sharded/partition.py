"""Opens a sharded run's environments and data, and deals its people among the shards."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trl_unlearn.configs.sharded import LoggedConfig, ShardedConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import Roster, deal
from trl_unlearn.core.personal import CROWD
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.core.state import State
from trl_unlearn.core.table import is_missing, is_text
from trl_unlearn.data.conventions import OPPOSITE
from trl_unlearn.data.log_schema import LogSchema, learn_schema, transitions
from trl_unlearn.data.named_log import NamedLog
from trl_unlearn.data.slices import Share, deal_log
from trl_unlearn.data.unseen_logs import unseen_transitions
from trl_unlearn.estimation.estimator import ReturnEstimator
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.off_policy.algorithms import algorithm_named, describe_model
from trl_unlearn.methods.off_policy.pretraining import SharedStart
from trl_unlearn.methods.rl.dataset import find_log, spaces_of
from trl_unlearn.methods.rl.environments import Targets, open_targets
from trl_unlearn.methods.rl.online import require_people
from trl_unlearn.methods.rl.sources import (
    OpenSource,
    open_sources,
    sampled_sources,
    source_environments,
)
from trl_unlearn.methods.rl.supervision import Supervision
from trl_unlearn.methods.sharded.held_out import split_log
from trl_unlearn.training.update_schedule import UpdateSchedule

logger = logging.getLogger(__name__)


def shard_seed(seed: int, number: int) -> int:
    return derive_seed(seed, "member", number)


def shard_of(config: ShardedConfig, seed: int, user: str) -> int:
    return deal(seed, "shard", user, config.unlearning.shards)


def roster_of(config: ShardedConfig, roster: Roster, seed: int, shard: int) -> Roster:
    """Return the roster with only the people of one shard."""
    return roster.only(lambda user: shard_of(config, seed, user) == shard)


def _require_fixed_actions(config: ShardedConfig, log: Log | None) -> None:
    """Refuse numbered transitions whose count of actions a deletion could lower under a source."""
    if not (isinstance(log, NamedLog) or config.value_of("data.actions")):
        raise UserError("with a logged source, set data.actions or env.id")


@dataclass(frozen=True)
class Sharding:
    """All that a sharded run learns from, and each shard's share of it.

    `kept_log` and `kept_sources` are as the run's folder keeps them. Named rows among them are
    encoded in `log` and `sources`, under a `schema` that is learned from the people who are in now.
    The log is None for a run that acts. `targets` is None for a log with no environment, and
    `env_codecs` is None if no source is an environment either.
    """

    context: Context[ShardedConfig]
    roster: Roster
    targets: Targets | None
    env_codecs: Codecs | None
    kept_log: Log | None
    kept_sources: Sequence[OpenSource]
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
        opened = cls(context, roster, targets, env_codecs, log, [], None)
        opened.require_fitting_actions()
        if not config.transfer.used and not config.transfer.has_start:
            return opened
        if config.transfer.used and not env_codecs:
            _require_fixed_actions(config, log)
        is_fixed = env_codecs is not None
        kept = open_sources(context, environments, own, opened.codecs, log, is_fixed)
        opened = replace(opened, kept_sources=kept)
        opened.require_fitting_schema()
        codecs, sources = opened.codecs, opened.sources
        start = SharedStart(context, codecs, sources) if config.transfer.has_start else None
        if config.has_start and (start.has_people if start else sources[0].people):
            raise UserError(
                "every shard would start from what people did, and could not forget them: "
                "pretrain on a first source that is an environment, or a file without user ids"
            )
        return replace(opened, start=start) if start else opened

    def without(self, users: frozenset[str]) -> "Sharding":
        def stays(user: str) -> bool:
            return user not in users

        roster = require_people(self.roster.only(stays))
        log = self.kept_log and self.kept_log.only(stays)
        sources = [each.only(stays).beside(log) for each in self.kept_sources]
        if log is not None and not len(log):
            raise UserError("no one would be left in the log: delete the run's folder instead")
        return replace(self, roster=roster, kept_log=log, kept_sources=sources)

    def grown(self, log: Log, config: ShardedConfig) -> "Sharding":
        """Return it with a longer config and log. Only named rows may change its spaces."""
        grown = replace(self, context=replace(self.context, config=config), kept_log=log)
        grown.require_fitting_actions()
        grown.require_fitting_schema()
        return grown

    def require_fitting_actions(self) -> None:
        if self.kept_log and not self.codecs.actions.is_discrete:
            try:
                describe_model(self.config, self.codecs)
            except UserError as error:
                advice = "the log's actions are continuous: train `exact_logged`, which takes those"
                raise UserError(advice) from error

    def require_fitting_schema(self) -> None:
        """Refuse what needs inputs that no deletion can change, or that have no gaps."""
        if self.env_codecs or not isinstance(log := self.kept_log, NamedLog) or not self.schema:
            return
        are_named = all(isinstance(each.experience, NamedLog) for each in self.kept_sources)
        if (self.config.has_start or not are_named) and not (self.schema.is_plain and log.actions):
            raise UserError(
                "pretraining, and a source run without named columns, need features that are all "
                "numbers without gaps, and the actions in data.columns.actions"
            )
        logs = [each for each in (log, *self._named_sources) if self.kept_sources]
        cells = (column for each in logs for column in each.cells().values())
        has_gaps = any(not is_text(column) and is_missing(column).any() for column in cells)
        if has_gaps and self.config.transfer.ratio_method != "one":
            raise UserError(
                "a density ratio needs numbers without gaps: leave those columns out, or set "
                "transfer.density_ratio.method=one"
            )

    @property
    def _named_sources(self) -> list[NamedLog]:
        return [log for each in self.kept_sources if isinstance(log := each.experience, NamedLog)]

    @property
    def has_conventions(self) -> bool:
        """Whether someone's cells may have settled what 12.000 or 01/02/2024 means in others'."""
        logs = [
            each for each in (self.kept_log, *self._named_sources) if isinstance(each, NamedLog)
        ]
        return any(OPPOSITE.keys() & own for log in logs for own in log.styles().values())

    @functools.cached_property
    def _split(self) -> tuple[Log | None, Log | None]:
        """The kept log's rows for training, and any that are held out."""
        return split_log(self.kept_log, self.config) if self.kept_log else (None, None)

    @functools.cached_property
    def schema(self) -> LogSchema | None:
        if not isinstance(training := self._split[0], NamedLog):
            return None
        logs = [training, *self._named_sources]
        return learn_schema(logs, self.config.value_of("data.history"))

    @functools.cached_property
    def log(self) -> Log | None:
        if self.schema and isinstance(training := self._split[0], NamedLog):
            return transitions("the log", training, self.schema, self.codecs)
        return self._split[0]

    @property
    def held_out_rows(self) -> Log | None:
        return self._split[1]

    @functools.cached_property
    def held_out(self) -> Log | None:
        """The steps of the people whom no shard learns from, if they have any."""
        if not isinstance(log := self._split[1], NamedLog):
            return log
        assert self.schema is not None
        has_steps = log.has_action().any()
        return unseen_transitions("the log", log, self.schema, self.codecs) if has_steps else None

    @functools.cached_property
    def estimator(self) -> ReturnEstimator | None:
        """The held-out log's, unless the curves would give away what a few people earned."""
        try:
            log = self.held_out
            return ReturnEstimator(log, self.codecs) if log and len(log.users) >= CROWD else None
        except UserError as error:  # A new run has been checked, and a deletion must go on.
            logger.warning("no return is estimated: %s", error)
            return None

    @functools.cached_property
    def sources(self) -> Sequence[OpenSource]:
        if self.schema is None:
            return self.kept_sources
        return [each.encoded(self.config, self.schema, self.codecs) for each in self.kept_sources]

    def is_encoded_like(self, other: "Sharding") -> bool:
        """Return whether the networks of both have the same inputs and outputs, in one order."""
        ours, theirs = (each.schema and each.schema.layout for each in (self, other))
        return self.description == other.description and ours == theirs

    @property
    def config(self) -> ShardedConfig:
        return self.context.config

    @functools.cached_property
    def codecs(self) -> Codecs:
        if self.env_codecs:
            return self.env_codecs
        if self.schema and self.kept_log:
            codecs = self.schema.codecs(self.kept_log.mask_size)
            return codecs.with_dtype("float32") if self.config.device == "mps" else codecs
        return spaces_of(self._split[0], self.config.value_of("data.actions"))

    @property
    def description(self) -> State:
        """The model's description. Without `standardise`, a log alone is scaled plainly."""
        config, is_numeric = self.config, self.codecs.observations.is_numeric
        scaled = config.value_of("data.standardise") and config.transfer.mode == "none"
        is_plain = bool(scaled and is_numeric and not config.standardise)
        return describe_model(config, self.codecs) | {"standardised": is_plain}

    @property
    def sampled(self) -> Sequence[OpenSource]:
        return sampled_sources(self.config, self.sources, self.codecs)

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
