"""Forgets people in a sharded run, by keeping only the snapshots that they had no part in."""

import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.format_1.snapshots import arithmetic_of
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import Queue, Visit, is_place_number
from trl_unlearn.core.state import State
from trl_unlearn.data.slices import first_other_round
from trl_unlearn.methods.base import Context, Revised
from trl_unlearn.methods.off_policy.algorithms import arithmetic, repeats_its_bits
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.methods.rl.experience import source_visits
from trl_unlearn.methods.sharded.building import sharded_setup
from trl_unlearn.methods.sharded.history import ShardHistory
from trl_unlearn.methods.sharded.partition import Sharding, shard_of, shard_seed
from trl_unlearn.rollout import determinism
from trl_unlearn.store.opening import parent_run
from trl_unlearn.store.receipts import NOT_REPLAYED, all_equal_bits
from trl_unlearn.store.snapshots import PRETRAINED, snapshot_name, stops
from trl_unlearn.training.source_sampler import source_name

logger = logging.getLogger(__name__)


def _relative_to(sharding: Sharding) -> str:
    claim = "a run in the same environment, with the same config and seed, that they never came to"
    if sharding.log is not None:
        claim = "a run with the same config, seed and log that excludes their rows"
    if sharding.has_conventions:
        claim += ", and keeps this one's decimal marks and order of day and month"
    if sharding.config.mentor.is_given:
        claim += ", under a mentor whose other answers owe nothing to them"
    if sharding.logs_of_people():
        claim += "; what others did because of them is still in the log"
    return claim


class ShardedRevision:
    """One seed of a stored sharded run, opened to forget people or to take more of a log."""

    def __init__(self, context: Context[Any]) -> None:
        sharding, (seed,), folder = Sharding.open(context), context.seeds, context.folder
        assert folder is not None
        self.history = history = ShardHistory(sharding.config, sharding.roster, seed, folder)
        self.sharding, self.seed = sharding, seed
        self.step, self.store = history.step, history.store
        self.relative_to, self._folder, self._stops = _relative_to(sharding), folder, history.stops

    @functools.cached_property
    def is_repeatable(self) -> bool:
        """Whether training from nothing, in this process, would give the same bits.

        With more threads or batched steps, the rounding depends on which shards train at once.
        """
        sharding, config = self.sharding, self.sharding.config
        last = [snapshot_name(at, self.step) for at in sharding.shards(self.seed) if self.step]
        # An entry is None for snapshots that do not say how they were made.
        used = [arithmetic_of(self.store.load(name, tensors=False)) for name in last]
        # A start outlives the snapshots that would say where it was trained.
        if config.has_start and not all_equal_bits(self._folder):
            return False
        here = arithmetic(config, sharding.context.device)
        # The seeds' own starts are trained in one batch, whose size a GPU's rounding follows.
        if "deterministic" in here and config.unlearning.pretrain and parent_run(self._folder):
            return False
        is_plain = repeats_its_bits(here) and not here["batched"]
        return is_plain and all(each == here for own in used for each in own)

    def knows(self, users: frozenset[str]) -> set[str]:
        logs = [*self.sharding.logs_of_people().values(), *filter(None, [self.sharding.kept_log])]
        logged = {user for log in logs for user in users.intersection(log.users)}
        return logged if self.sharding.log is not None else logged | self._on_the_roster(users)

    def _on_the_roster(self, users: frozenset[str]) -> set[str]:
        roster = self.sharding.roster
        if roster.listed is not None:
            return set(users.intersection(roster.listed))
        if not self.history.is_finished:
            return set(filter(is_place_number, users))
        came = {user for at in self._shards_of(users) for user in self.history.people_of(at)}
        return came & users

    def _shards_of(self, users: frozenset[str]) -> list[int]:
        dealt = {shard_of(self.sharding.config, self.seed, user) for user in users}
        return [shard for shard in self.sharding.shards(self.seed) if shard in dealt]

    def _clean_stops(self, shard: int, users: frozenset[str]) -> list[int]:
        """Return the steps of the shard's snapshots from before the first of these people."""
        clean = self._stops
        for source, log in self.sharding.logs_of_people().items():
            if share := self.sharding.shares(self.seed, source).get(shard):
                is_asked = np.array([user in users for user in log.users])
                theirs = is_asked[log.steps["user"][share.rows]]
                clean = clean[: share.rounds[theirs].min(initial=len(clean))]
        if self.sharding.log is not None:
            return clean
        people = self.history.people_of(shard)
        first = next((at for at, user in enumerate(people) if user in users), len(people))
        return [step for step in clean if self.history.episodes_begun(shard, step) <= first]

    def _replays_alike(self, users: frozenset[str]) -> bool:
        """Check that the environments repeat the episodes in these people's shards.

        Other shards are checked if those hold no one else.
        """
        sharding, own = self.sharding, self._shards_of(users)
        if not self.step or not own:
            return True
        for source in sharding.sampled:
            if isinstance(source.experience, EnvFactory):
                visits = source_visits(shard_seed(self.seed, own[0]), source.number, 0)
                played = self._played(own[0], source_name(source.number), visits)
                if not self._check(source.experience, list(played)):
                    return False
        if sharding.log is not None:
            return True
        assert sharding.targets is not None
        checked = 0
        for shard in [*own, *(each for each in sharding.shards(self.seed) if each not in own)]:
            if checked and shard not in own:
                break
            played = self._played(shard, "target", Queue(self.history.roster_of(shard), self.seed))
            others = [episode for episode in played if episode.visit.user_id not in users]
            if not self._check(sharding.targets.training, others):
                return False
            checked += len(others)
        return True

    def _check(self, env_factory: EnvFactory, episodes: list[determinism.Played]) -> bool:
        env, codecs = env_factory.make(), env_factory.codecs
        # A GPU may have stepped a source in its batched form.
        exactly = self.is_repeatable and self.sharding.context.device.type == "cpu"
        return determinism.replays_alike(env, codecs, episodes, exactly=exactly)

    def _played(
        self, shard: int, role: str, visits: Callable[[int], Visit]
    ) -> Iterator[determinism.Played]:
        records = self.history.records(shard, role)
        numbers, firsts, lengths = np.unique(
            records["episode"], return_index=True, return_counts=True
        )
        for at in determinism.spread(len(numbers)):
            rows = slice(firsts[at], firsts[at] + lengths[at])
            own = {name: column[rows] for name, column in records.items()}
            yield determinism.Played(
                visits(int(numbers[at])),
                np.concatenate([own["observation"][:1], own["next_observation"]]),
                own["action"],
                own["reward"],
                bool(own["terminated"][-1]),
            )

    def _updates(self, step: int) -> int:
        return self.sharding.schedule.updates_by(self.sharding.config.shard_steps(step))

    def rewind(self, users: frozenset[str]) -> tuple[Sharding, list[Path], dict[str, int]]:
        """Return the run without them, the snapshots that still hold, and the cost of the rest."""
        rest, touched = self.sharding.without(users), self._shards_of(users)
        shards = rest.shards(self.seed)
        clean = {
            at: self._clean_stops(at, users) if at in touched else self._stops for at in shards
        }
        # An action, a category or a gap may have been theirs alone, and shapes every network.
        if not rest.is_encoded_like(self.sharding):
            clean = {shard: [] for shard in shards}
        done = [max(steps, default=0) for steps in clean.values()]
        cost = {
            "shards_rewound": sum(step < self.step for step in done),
            "updates": sum(self._updates(self.step) - self._updates(step) for step in done),
            "updates_to_retrain": len(shards) * self._updates(self.step),
        }
        return rest, self._stored(clean), cost

    def without(self, users: frozenset[str]) -> Revised:
        claim: State = {} if self._replays_alike(users) else {"reason": NOT_REPLAYED}
        claim["equal_bits"] = self.is_repeatable and not self.sharding.config.mentor.is_a_person
        rest, kept, cost = self.rewind(users)
        setup = sharded_setup(rest, [self.seed], "forgetting", kept)
        return Revised(setup, self.step, kept, cost, {}, claim)

    def grown(self, log: Log, longer: ShardedConfig) -> Revised:
        """Return the run so far as part of a `longer` one.

        A new shard must catch up. So must one whose earlier steps the batch has changed, as it does
        by continuing an episode that had ended. A new action or category changes them all.
        """
        step = self.step - self.step % longer.snapshot_every
        steps, grown = stops(step, longer.snapshot_every), self.sharding.grown(log, longer)
        clean = {
            at: steps[: self._rounds_alike(grown, at)] for at in self.sharding.shards(self.seed)
        }
        if behind := sum(own != steps for own in clean.values()):
            cause = "brings a new action, category or gap"
            if grown.is_encoded_like(self.sharding):
                cause = (
                    "changes earlier steps, as by continuing an episode that had ended (a log that "
                    "is still growing suits data.last_row=truncated)"
                )
            logger.warning("the batch %s, so %d shard(s) are trained again", cause, behind)
        kept = self._stored(clean)
        return Revised(sharded_setup(grown, [self.seed], "adding", kept), step, kept, {}, {})

    def _rounds_alike(self, grown: Sharding, shard: int) -> int | None:
        """Count the first rounds in which a shard has the same steps as before. None is all."""
        if grown.schema is None:
            return None
        if not grown.is_encoded_like(self.sharding) or shard not in grown.shares(self.seed):
            return 0
        assert self.sharding.log is not None
        assert grown.log is not None
        before, after = (each.shares(self.seed)[shard] for each in (self.sharding, grown))
        return first_other_round(self.sharding.log, before, grown.log, after)

    def _stored(self, steps: dict[int, list[int]]) -> list[Path]:
        """Return the files of each shard's snapshots at its `steps`, and of any pretraining."""
        names = [snapshot_name(shard, step) for shard, own in steps.items() for step in own]
        return [self.store.path(name) for name in (*names, PRETRAINED) if name in self.store]
