"""What a sharded run is made of: its environments, its people, and each shard's share of them."""

import copy
import functools
from contextlib import ExitStack

import torch

from trl_unlearn.api.assembly import require_people
from trl_unlearn.api.environments import Copies
from trl_unlearn.api.logged_data import find_log, spaces_of
from trl_unlearn.api.models import describe_model
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.workshop import Workshop
from trl_unlearn.configs.sharded import LoggedConfig, ShardedConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import Admits, Roster, deal
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.core.state import State
from trl_unlearn.data.slices import Share, deal_log
from trl_unlearn.training.run_folder import RunFolder


class Sharding:
    """`log` is None for a run that acts. `targets` is None for a log with no environment."""

    def __init__(
        self,
        config: ShardedConfig,
        provided: Provided,
        admits: Admits,
        device: torch.device,
        cleanup: ExitStack,
        folder: RunFolder | None,
    ) -> None:
        self.config, self.provided, self.device = config, provided, device
        self.roster = require_people(Roster(config.roster, admits))
        self.targets = self.sources = None
        if config.env.id is not None:
            self.targets = Copies(provided.target_factory(config), "env", cleanup)
        if config.transfer.mode != "none":
            self.sources = Copies(provided.source_factory(config), "transfer.source", cleanup)
            if self.targets:
                self.sources.require_spaces_of(self.targets.codecs, "env")
        self.log: Log | None = None
        if isinstance(config, LoggedConfig):
            self.log = find_log(config, admits, self.targets or self.sources, folder)
        self._shares: dict[int, dict[int, Share]] = {}

    def without(self, users: frozenset[str]) -> "Sharding":
        rest = copy.copy(self)
        rest.__dict__.pop("codecs", None)
        rest.roster = require_people(self.roster.only(lambda user: user not in users))
        rest.log, rest._shares = self.log and self.log.only(lambda user: user not in users), {}
        if rest.log is not None and not len(rest.log):
            raise UserError("no one would be left in the log: delete the run's folder instead")
        return rest

    @functools.cached_property
    def codecs(self) -> Codecs:
        if copies := self.targets or self.sources:
            return copies.codecs
        assert self.log is not None
        assert isinstance(self.config, LoggedConfig)
        return spaces_of(self.log, self.config.data.actions)

    @property
    def description(self) -> State:
        """A source is read unscaled when it is pretrained on, so a run with one is not scaled."""
        leaves, config = self.codecs.observations.leaves, self.config
        is_numeric = all(leaf.counts is None and leaf.image_axes is None for leaf in leaves)
        asked = isinstance(config, LoggedConfig) and config.data.standardise
        scaled = asked and is_numeric and self.sources is None
        return describe_model(config, self.codecs) | {"standardised": scaled}

    @property
    def workshop(self) -> Workshop:
        config = self.config
        # A snapshot takes its new records from replay, which must therefore still have them all.
        least = config.shard_steps(config.snapshot_every) + 1
        capacity = min(max(config.dqn.buffer_size, least), config.shard_steps(config.steps))
        planned = config.shard_steps(config.planned_steps)
        return Workshop(config, self.codecs, self.device, planned, capacity)

    def shard_of(self, seed: int, user: str) -> int:
        return deal(seed, "shard", user, self.config.unlearning.shards)

    def roster_of(self, seed: int, shard: int) -> Roster:
        return self.roster.only(lambda user: self.shard_of(seed, user) == shard)

    def shares(self, seed: int) -> dict[int, Share]:
        assert self.log is not None
        assert isinstance(self.config, LoggedConfig)
        if seed not in self._shares:
            how = self.config.unlearning
            self._shares[seed] = deal_log(self.log, seed, how.shards, how.slices)
        return self._shares[seed]

    def shards(self, seed: int) -> list[int]:
        """Those with anyone in them."""
        if self.log is not None:
            return list(self.shares(seed))
        if self.roster.listed is None:
            return list(range(self.config.unlearning.shards))
        people = (user for user in self.roster.listed if user and self.roster.admits(user))
        return sorted({self.shard_of(seed, user) for user in people})
