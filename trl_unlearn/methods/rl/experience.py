"""Builds an agent's collectors, replay buffers and source samplers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from trl_unlearn.agents.density_ratio import estimators
from trl_unlearn.agents.density_ratio.classifiers import Classifiers
from trl_unlearn.alignment.aligner import Aligner
from trl_unlearn.alignment.simulator import Simulator
from trl_unlearn.alignment.survey import random_play
from trl_unlearn.configs.agents import AgentConfig
from trl_unlearn.core.codecs import BoxCodec, Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, DensityRatio, Policy, Rows, Weights
from trl_unlearn.core.log import Log
from trl_unlearn.core.memory import home_for, require_memory
from trl_unlearn.core.people import Queue, Visit, source_visit
from trl_unlearn.core.seeding import generator
from trl_unlearn.data.image_replay import ImageReplay, bytes_per_packed_record
from trl_unlearn.data.replay import Replay, bytes_per_record
from trl_unlearn.data.slices import Share, Shares, SlicedRows, whole
from trl_unlearn.envs.settable import setter_of
from trl_unlearn.methods.rl.collectors import build_collector, target_slots
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.methods.rl.sources import OpenSource, source_seed
from trl_unlearn.ops.schedules import exploration_rate
from trl_unlearn.rollout.batched_collector import BatchedCollector
from trl_unlearn.rollout.collector import Collector
from trl_unlearn.rollout.env_runner import EnvSlot, Step
from trl_unlearn.rollout.exploration import EpsilonGreedy, Exploration, InTurns, MaskedEpsilonGreedy
from trl_unlearn.rollout.steering import SteeredRunner
from trl_unlearn.rollout.supervisor import Supervisor
from trl_unlearn.rollout.vector import SyncVectorEnv
from trl_unlearn.training.aligning import AlignedSource, Aligning
from trl_unlearn.training.clock import Clock
from trl_unlearn.training.experience import AnyReplay, OnlineExperience
from trl_unlearn.training.guard import Guard
from trl_unlearn.training.source_sampler import Reweighting, SourceSampler
from trl_unlearn.training.update_schedule import DataSources

logger = logging.getLogger(__name__)

# The steps of random play on which a simulator's hooks are tried.
TRIAL_STEPS = 64


def source_visits(seed: int, number: int, copy: int) -> Callable[[int], Visit]:
    return partial(source_visit, source_seed(seed, number), copy)


def source_copies(config: AgentConfig, sources: Sequence[OpenSource]) -> int:
    """Count the copies of source environments that one member steps."""
    return config.transfer.ratio * sum(isinstance(s.experience, EnvFactory) for s in sources)


def require_replay_memory(records: int, codecs: Codecs, device: torch.device, key: str) -> None:
    each = bytes_per_packed_record if codecs.observations.has_frames else bytes_per_record
    size = records * each(codecs)
    require_memory(size, home_for(size, device), f"replay (see {key})")


def check_logged_actions(sources: Sequence[OpenSource], codecs: Codecs) -> None:
    """Say how many of a source's stored steps have an action that the target cannot take."""
    for source in sources:
        if isinstance(log := source.experience, Log) and isinstance(codecs.actions, BoxCodec):
            beyond = len(log) - int(codecs.actions.are_within(log.steps["action"]).sum())
            if beyond == len(log):
                raise UserError(f"every action in {source.key} is beyond the bounds of env's")
            if beyond:
                logger.warning(
                    "%s of the %s steps in %s are left out, since their actions are beyond the "
                    "bounds of env's",
                    f"{beyond:,}",
                    f"{len(log):,}",
                    source.key,
                )


def epsilon_greedy(
    config: AgentConfig, policy: Policy, codecs: Codecs, steps: int, warmup: int, in_source: bool
) -> Exploration:
    """Return the exploration that the `exploration` keys plan for a run of `steps` steps."""
    keys, least = config.value_of("exploration"), config.transfer.exploration * in_source

    def epsilon(at: Array) -> Array:
        rate = exploration_rate(at, keys.start, keys.end, keys.fraction * steps, warmup)
        return np.maximum(rate, least)

    if (mask := codecs.observations.mask) is not None:
        return MaskedEpsilonGreedy(policy, mask, epsilon)
    return EpsilonGreedy(policy, codecs.actions.count, epsilon)


@dataclass(frozen=True)
class ExperienceBuilder:
    """Builds the collectors, replay buffers and samplers of members: a run's seeds, or its shards.

    Each member has a seed, and a name for messages. Replay holds the last `capacity` steps of the
    target, and of each copy of a source. `restart` gives a member untrained weights, in place of
    its start.
    """

    config: AgentConfig
    codecs: Codecs
    device: torch.device
    seeds: Sequence[int]
    names: Sequence[str]
    exploration: Exploration | None
    source_exploration: Exploration | None
    capacity: int
    n_step: int = 1
    restart: Callable[[int], None] | None = None

    def target(
        self, env_factory: EnvFactory, queues: Sequence[Queue], supervisor: Supervisor | None
    ) -> OnlineExperience:
        assert self.exploration is not None
        copies: int = self.config.value_of("num_envs") or 1
        slots = target_slots(queues, self.names, copies)
        acting = _generators(self.seeds, "target", "acting")
        exploration = InTurns(self.exploration, copies) if copies > 1 else self.exploration
        collector = build_collector(
            self.config.speed, self.device, env_factory, slots, acting, exploration, supervisor
        )
        replay = self._replay(
            self.seeds, "target", copies, self.n_step, -(-self.capacity // copies)
        )
        return OnlineExperience(collector, replay, "train/{}", steps_per_turn=copies)

    def source(
        self,
        source: OpenSource,
        shares: Shares | None = None,
        steer: Callable[[int, Step], Array] | None = None,
        n_step: int | None = None,
    ) -> OnlineExperience | Rows:
        """Return a source's experience. Of a log, each member gets its share, or else all.

        `steer` says where a member's episode goes on from, in a simulator that can be set.
        """
        n_step = n_step or self.n_step
        experience, number, config = source.experience, source.number, self.config
        seeds, copies = [source_seed(seed, number) for seed in self.seeds], config.transfer.ratio
        if isinstance(experience, Log):
            shares = self._usable(experience, shares or [whole(experience)] * len(seeds))
            return self._sliced(experience, shares, _generators(seeds, "source log"), n_step)
        assert self.source_exploration is not None
        title = f"source {number}" if config.transfer.sources else "the source"
        slots = [
            EnvSlot(source_visits(seed, number, copy), f"{title} of {name}")
            for seed, name in zip(self.seeds, self.names, strict=True)
            for copy in range(copies)
        ]
        acting = _generators(seeds, "source", "acting")
        collector: Collector | BatchedCollector
        if steer and setter_of(experience.first):
            runners = [
                SteeredRunner(experience.make(), self.codecs, slot, partial(steer, at // copies))
                for at, slot in enumerate(slots)
            ]
            collector = Collector(
                SyncVectorEnv(runners), acting, self.source_exploration, self.codecs
            )
        else:
            collector = build_collector(
                config.speed, self.device, experience, slots, acting, self.source_exploration, None
            )
        tag = "train/source_{}" + (f"/source_{number}" if number else "")
        replay = self._replay(seeds, "source", copies, n_step, self.capacity)
        return OnlineExperience(collector, replay, tag)

    def logged_target(self, log: Log, shares: Shares) -> SlicedRows:
        holds_out = self.config.transfer.is_guarded
        return self._sliced(log, shares, _generators(self.seeds, "log"), self.n_step, holds_out)

    def sampler(self, source: OpenSource, shares: Shares | None = None) -> SourceSampler:
        has_rows, members = None, len(self.seeds)
        if self.config.value_of("transfer.mode") == "align":
            return self._aligned(source, shares)
        if shares is not None and isinstance(source.experience, Log):
            usable = self._usable(source.experience, shares)
            has_rows = torch.tensor([[float(each is not None)] for each in usable]).to(self.device)
        experience, reweighting = self.source(source, shares), self._reweighting(source)
        return SourceSampler(source.number, source.key, experience, members, reweighting, has_rows)

    def data_sources(
        self, learner: Weights, target: OnlineExperience | Rows, samplers: Sequence[SourceSampler]
    ) -> DataSources:
        transfer = self.config.transfer
        guard = Guard(learner, len(self.seeds), len(transfer.used)) if transfer.is_guarded else None
        aligned = [AlignedSource(s.key, s.rows, s.aligner) for s in samplers if s.aligner]
        aligning = Aligning(aligned, self.names, self.restart) if aligned else None
        clock = Clock(self.config.steps, self.config.value_of("transfer.adapt") or 0)
        return DataSources(self.names, target, samplers, guard, aligning, clock)

    def _aligned(self, source: OpenSource, shares: Shares | None) -> SourceSampler:
        config, simulator = self.config, None
        if isinstance(source.experience, EnvFactory):
            simulator = Simulator(source.experience.make(), self.codecs, source.key, config.gamma)
        seeds = [source_seed(seed, source.number) for seed in self.seeds]
        waves = config.value_of("transfer.curved_features")
        aligner = Aligner(self.codecs, simulator, seeds, config.gamma, waves)
        if simulator and simulator.has_hooks and isinstance(source.experience, EnvFactory):
            with source.experience.first_use("in random play"):  # Before any pretraining.
                played = random_play(
                    source.experience.make(), self.codecs, TRIAL_STEPS, config.gamma, 0
                )
            aligner.try_hooks(played)
        # A deletion from shards checks that the source repeats its episodes from their actions.
        steer = None if config.value_of("unlearning.shards") else aligner.steer
        # A moved step does not lead to the next row, so no longer return can be made of them.
        experience = self.source(source, shares, steer, n_step=1)
        return SourceSampler(source.number, source.key, experience, len(seeds), None, None, aligner)

    def _usable(self, log: Log, shares: Shares) -> Shares:
        """Leave out actions beyond the bounds, whose outcomes would pass for those at a bound."""
        if not isinstance(self.codecs.actions, BoxCodec):
            return shares
        is_within = self.codecs.actions.are_within(log.steps["action"])

        def within(share: Share) -> Share | None:
            kept = is_within[share.rows]
            return Share(share.rows[kept], share.rounds[kept]) if kept.any() else None

        return [share and within(share) for share in shares]

    def _reweighting(self, source: OpenSource) -> Reweighting | None:
        config, how = self.config, self.config.transfer.density_ratio
        ratio: DensityRatio
        if source.estimator is not None:
            ratio = estimators.Refitted(
                source.estimator, len(self.seeds), self.codecs.observations.size
            )
        elif config.transfer.ratio_method == "classifier":
            own = [source_seed(seed, source.number) for seed in self.seeds]
            standardise = config.value_of("standardise") is not False
            ratio = Classifiers(
                self.codecs,
                own,
                self.device,
                updates=how.updates,
                prior=how.prior,
                standardise=standardise,
            )
        else:
            return None
        is_darc = config.value_of("transfer.mode") == "darc"
        penalty = config.value_of("transfer.darc_penalty") if is_darc else None
        return Reweighting(
            ratio, estimators.overlap_in(self.codecs.observations), how.clip, penalty
        )

    def _replay(
        self, seeds: Sequence[int], role: str, copies: int, n_step: int, capacity: int
    ) -> AnyReplay:
        return (ImageReplay if self.codecs.observations.has_frames else Replay)(
            self.codecs,
            _generators(seeds, role, "replay"),
            self.device,
            capacity=capacity,
            copies=copies,
            gamma=self.config.gamma,
            n_step=n_step,
            reward_clip=self.config.value_of("dqn.reward_clip"),
        )

    def _sliced(
        self,
        log: Log,
        shares: Shares,
        generators: list[np.random.Generator],
        n_step: int,
        holds_out: bool = False,
    ) -> SlicedRows:
        return SlicedRows(
            *(log, shares, generators, self.device),
            gamma=self.config.gamma,
            n_step=n_step,
            holds_out=holds_out,
            reward_clip=self.config.value_of("dqn.reward_clip"),
        )


def _generators(seeds: Sequence[int], *purpose: str) -> list[np.random.Generator]:
    return [generator(seed, *purpose) for seed in seeds]
