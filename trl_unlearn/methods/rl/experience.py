"""Makes an agent's streams of experience, for members that are seeds or shards."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trl_unlearn.agents.density_ratio import estimators
from trl_unlearn.agents.density_ratio.classifiers import Classifiers
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.configs.planners import PlannerConfig
from trl_unlearn.core.interfaces import Array, DensityRatio, Policy, Rows
from trl_unlearn.core.log import Log
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.people import Queue, Visit, source_visit
from trl_unlearn.core.seeding import derive_seed, generator
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.data.replay import Replay, bytes_per_record
from trl_unlearn.data.slices import Share, SlicedRows, whole
from trl_unlearn.methods.rl.collectors import build_collector, target_routes
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.methods.rl.sources import OpenSource
from trl_unlearn.ops.schedules import exploration_rate
from trl_unlearn.rollout.env_runner import Route
from trl_unlearn.rollout.supervisor import Supervisor
from trl_unlearn.training.guard import Guard
from trl_unlearn.training.source_sampler import Alignment, SourceSampler
from trl_unlearn.training.streams import Stream


def source_seed(seed: int, number: int) -> int:
    return derive_seed(seed, "source number", number) if number else seed


def source_visits(seed: int, number: int, lane: int) -> Callable[[int], Visit]:
    return functools.partial(source_visit, source_seed(seed, number), lane)


@dataclass(frozen=True)
class ExperienceBuilder:
    """In a member's own steps, exploration is planned for `steps` and replay holds `capacity`."""

    config: DqnConfig | PlannerConfig
    codecs: Codecs
    device: torch.device
    steps: int
    capacity: int

    def lanes(self, sources: Sequence[OpenSource]) -> int:
        """Of one member, in all the sources that are environments."""
        return self.config.transfer.ratio * sum(
            isinstance(s.experience, EnvFactory) for s in sources
        )

    def require_memory(self, members: int, lanes: int) -> None:
        size = members * self.capacity * lanes * bytes_per_record(self.codecs.observations)
        key = "dqn.buffer_size" if isinstance(self.config, DqnConfig) else "steps"
        require_memory(size, self.device, f"replay (see {key})")

    def target(
        self,
        targets: EnvFactory,
        queues: Sequence[Queue],
        seeds: Sequence[int],
        names: Sequence[str],
        policy: Policy,
        supervisor: Supervisor | None = None,
    ) -> Stream:
        routes = target_routes(queues, names)
        env_factory = targets.for_training
        return self._stream(
            "target", seeds, policy, env_factory, routes, 0.0, "train/{}", supervisor
        )

    def source(
        self,
        source: OpenSource,
        seeds: Sequence[int],
        names: Sequence[str],
        policy: Policy,
        shares: Sequence[Share | None] | None = None,
    ) -> Stream | Rows:
        """Of a log, each member gets its share, or else all."""
        experience, number, transfer = source.experience, source.number, self.config.transfer
        own_seeds = [source_seed(seed, number) for seed in seeds]
        if isinstance(experience, Log):
            shares = shares or [whole(experience)] * len(seeds)
            return self.logged_rows(experience, shares, own_seeds, "source log")
        title = f"source {number}" if transfer.sources else "the source"
        routes = [
            Route(source_visits(seed, number, lane), f"{title} of {name}")
            for seed, name in zip(seeds, names, strict=True)
            for lane in range(transfer.ratio)
        ]
        tag = "train/source_{}" + (f"/source_{number}" if number else "")
        return self._stream(
            "source", own_seeds, policy, experience, routes, transfer.exploration, tag
        )

    def logged_rows(
        self,
        log: Log,
        shares: Sequence[Share | None],
        seeds: Sequence[int],
        purpose: str,
        holds_out: bool = False,
    ) -> SlicedRows:
        generators, config = [generator(seed, purpose) for seed in seeds], self.config
        return SlicedRows(
            log,
            shares,
            generators,
            self.device,
            gamma=config.gamma,
            n_step=config.n_step,
            holds_out=holds_out,
        )

    def sampler(
        self,
        source: OpenSource,
        seeds: Sequence[int],
        names: Sequence[str],
        policy: Policy,
        shares: Sequence[Share | None] | None = None,
    ) -> SourceSampler:
        has_rows = None
        if shares is not None:
            has_rows = torch.tensor([[float(each is not None)] for each in shares]).to(self.device)
        experience = self.source(source, seeds, names, policy, shares)
        alignment = self._alignment(source, seeds)
        return SourceSampler(source.number, source.key, experience, len(seeds), alignment, has_rows)

    def guard(self, members: int) -> Guard | None:
        transfer = self.config.transfer
        experts = [*(f"source_{at}" for at in range(len(transfer.used))), "target_only"]
        return Guard(members, experts) if transfer.is_guarded else None

    def _alignment(self, source: OpenSource, seeds: Sequence[int]) -> Alignment | None:
        config, how = self.config, self.config.transfer.density_ratio
        ratio: DensityRatio
        if source.estimator is not None:
            ratio = estimators.Refitted(source.estimator, len(seeds))
        elif config.transfer.ratio_method == "classifier":
            own = [source_seed(seed, source.number) for seed in seeds]
            ratio = Classifiers(self.codecs, own, self.device, updates=how.updates, prior=how.prior)
        else:
            return None
        is_darc = isinstance(config, DqnConfig) and config.transfer.mode == "darc"
        penalty = config.transfer.darc_penalty if is_darc else None  # type: ignore[union-attr]
        return Alignment(ratio, estimators.overlap_in(self.codecs.observations), how.clip, penalty)

    def _stream(
        self,
        role: str,
        seeds: Sequence[int],
        policy: Policy,
        env_factory: EnvFactory,
        routes: Sequence[Route],
        least_exploration: float,
        tag: str,
        supervisor: Supervisor | None = None,
    ) -> Stream:
        config = self.config

        def exploration(steps: Array) -> Array:
            falling = config.exploration
            duration = falling.fraction * self.steps
            rate = exploration_rate(steps, falling.start, falling.end, duration, config.warmup)
            return np.maximum(rate, least_exploration)

        acting, sampling = (
            [generator(seed, role, use) for seed in seeds] for use in ("acting", "replay")
        )
        replay = Replay(
            self.codecs.observations,
            sampling,
            self.device,
            capacity=self.capacity,
            lanes=len(routes) // len(seeds),
            gamma=config.gamma,
            n_step=config.n_step,
        )
        collector = build_collector(
            config.speed, self.device, env_factory, routes, acting, policy, supervisor
        )
        return Stream(collector, replay, exploration, tag)
