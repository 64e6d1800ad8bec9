"""Makes the parts of a DQN job, for members that are seeds or shards."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trl_unlearn.agents.dqn import DqnUpdate
from trl_unlearn.agents.learner import QLearner, UpdateRule
from trl_unlearn.agents.networks import QNetwork
from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.agents.rwt import RwtUpdate
from trl_unlearn.api.environments import Copies
from trl_unlearn.api.machine import require_memory
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.people import Queue, source_visit
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.data.replay import Replay, bytes_per_record
from trl_unlearn.ops.schedules import exploration_rate
from trl_unlearn.training.collector import Collector
from trl_unlearn.training.lane import Lane
from trl_unlearn.training.online import Cadence, Stream

# The most floats that one member's layer holds in one pass of the target network: it fits a cache.
FLOATS_PER_PASS = 2**18


@dataclass(frozen=True)
class Workshop:
    """In a member's own steps, exploration is planned for `steps` and replay holds `capacity`."""

    config: DqnConfig
    codecs: Codecs
    device: torch.device
    steps: int
    capacity: int

    def require_memory(self, members: int, target_lanes: int = 1) -> None:
        transfer = self.config.transfer
        lanes = target_lanes + (0 if transfer.mode == "none" else transfer.ratio)
        size = members * self.capacity * lanes * bytes_per_record(self.codecs.observations)
        require_memory(size, self.device, "replay (see dqn.buffer_size)")

    def learner(self, network: QNetwork, conservatism: float = 0.0) -> QLearner:
        dqn, correction = self.config.dqn, self.config.transfer.correction
        rule: UpdateRule
        if network.correction is None:
            rule = DqnUpdate(
                network,
                lr=self.config.lr,
                max_norm=dqn.max_grad_norm,
                loss=dqn.loss,
                conservatism=conservatism,
            )
        else:
            rule = RwtUpdate(
                network,
                lr=self.config.lr,
                correction_lr=correction.lr,
                shrinkage=correction.shrinkage,
                max_norm=dqn.max_grad_norm,
                loss=dqn.loss,
                conservatism=conservatism,
            )
        return QLearner(network, rule, dqn.double)

    def target_lanes(
        self, targets: Copies, queues: Sequence[Queue], names: Sequence[str]
    ) -> list[list[Lane]]:
        return [
            [Lane(targets.make(), self.codecs, queue, f"the environment of {name}")]
            for queue, name in zip(queues, names, strict=True)
        ]

    def source_lanes(
        self, sources: Copies, seeds: Sequence[int], names: Sequence[str]
    ) -> list[list[Lane]]:
        return [
            [
                Lane(
                    sources.make(),
                    self.codecs,
                    functools.partial(source_visit, seed, lane),
                    f"the source of {name}",
                )
                for lane in range(self.config.transfer.ratio)
            ]
            for seed, name in zip(seeds, names, strict=True)
        ]

    def stream(
        self, role: str, seeds: Sequence[int], network: QNetwork, lanes: list[list[Lane]]
    ) -> Stream:
        """`role` is target or source."""
        config = self.config
        least = config.transfer.exploration if role == "source" else 0.0

        def exploration(steps: Array) -> Array:
            falling = config.exploration
            duration = falling.fraction * self.steps
            rate = exploration_rate(steps, falling.start, falling.end, duration, config.dqn.warmup)
            return np.maximum(rate, least)

        acting, sampling = (
            [generator(seed, role, use) for seed in seeds] for use in ("acting", "replay")
        )
        replay = Replay(
            self.codecs.observations,
            sampling,
            self.device,
            capacity=self.capacity,
            lanes=len(lanes[0]),
            gamma=config.gamma,
            n_step=config.dqn.n_step,
        )
        policy = GreedyPolicy(network, self.device)
        return Stream(
            Collector(lanes, acting, policy, self.codecs.actions.count), replay, exploration
        )

    @property
    def cadence(self) -> Cadence:
        config, dqn, codecs = self.config, self.config.dqn, self.codecs
        widest = max(
            codecs.observations.feature_count, codecs.actions.count, *config.network.hidden
        )
        per_pass = max(1, FLOATS_PER_PASS // (widest * config.batch_size))
        return Cadence(
            dqn.warmup, dqn.train_every, dqn.target_every, dqn.updates, per_pass, config.batch_size
        )
