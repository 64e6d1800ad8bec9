"""Builds the job that a DQN config describes."""

import functools
import logging
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch

from trl_unlearn.agents.dqn import DqnUpdate
from trl_unlearn.agents.learner import QLearner, UpdateRule
from trl_unlearn.agents.networks import QNetwork
from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.agents.rwt import RwtUpdate
from trl_unlearn.api.environments import Copies
from trl_unlearn.api.machine import require_memory
from trl_unlearn.api.models import build_network, describe_model
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.setup import Setup
from trl_unlearn.configs.dqn import DqnConfig, Source
from trl_unlearn.core.interfaces import Array, Evaluator
from trl_unlearn.core.people import roster_visit, source_visit
from trl_unlearn.core.seeding import derive_seed, generator
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.data.replay import Replay, bytes_per_record
from trl_unlearn.envs.grid_report import GridReport, bare_grid
from trl_unlearn.evaluation.episodes import MAX_COPIES, EpisodeEvaluator
from trl_unlearn.ops.schedules import exploration_rate, next_multiple
from trl_unlearn.training.collector import Collector
from trl_unlearn.training.lane import Lane
from trl_unlearn.training.online import Cadence, OnlineJob, Stream
from trl_unlearn.training.shipping import Shipping
from trl_unlearn.training.trainer import Schedule

logger = logging.getLogger(__name__)

# The most floats that one member's layer holds in one pass of the target network: it fits a cache.
FLOATS_PER_PASS = 2**18


def assemble_agents(
    config: DqnConfig,
    seeds: Sequence[int],
    provided: Provided,
    device: torch.device,
    cleanup: ExitStack,
    is_new: bool,
) -> Setup:
    """A mistake in the set-up shows here, before a file is written."""
    targets = Copies(provided.target_factory(config), "env", cleanup)
    codecs = targets.codecs
    source_lanes = 0 if config.transfer.mode == "none" else config.transfer.ratio
    records = len(seeds) * _capacity(config) * (1 + source_lanes)
    require_memory(
        records * bytes_per_record(codecs.observations), device, "replay (see dqn.buffer_size)"
    )

    description = describe_model(config, codecs)
    network = build_network(description, seeds, provided).to(device)
    policy = GreedyPolicy(network, device)
    learner = QLearner(network, _update_rule(config, network), config.dqn.double)

    lanes = [
        [
            Lane(
                targets.make(),
                codecs,
                functools.partial(roster_visit, seed),
                f"the environment of seed {seed}",
            )
        ]
        for seed in seeds
    ]
    if is_new:
        _try_out(config, targets, lanes[0][0])
    stream = functools.partial(_stream, config, seeds, codecs, policy, device)
    target, source = stream("target", lanes, 0.0), None
    if source_lanes:
        sources = Copies(provided.source_factory(config), "transfer.source", cleanup)
        sources.require_spaces_of(codecs, "env")
        lanes = [
            [
                Lane(
                    sources.make(),
                    codecs,
                    functools.partial(source_visit, seed, lane),
                    f"the source of seed {seed}",
                )
                for lane in range(source_lanes)
            ]
            for seed in seeds
        ]
        if is_new:
            with sources.first_use("at its first reset"):
                lanes[0][0].observe()
        source = stream("source", lanes, config.transfer.exploration)

    evaluators = _evaluators(config, seeds, targets, policy) if config.eval.every else []
    shipping = Shipping(learner, description, config.eval.keep_best)
    job = OnlineJob(seeds, learner, target, source, _cadence(config, codecs), evaluators, shipping)
    label = {"rwt": "RWT-DQN", "pool": "pooled DQN", "none": "DQN"}[config.transfer.mode]
    return Setup(job, _schedule(config), label)


def _schedule(config: DqnConfig) -> Schedule:
    return Schedule(
        steps=config.steps,
        log_every=config.log.every or min(1000, max(1, config.steps // 100)),
        eval_every=config.eval.every,
        checkpoint_every=config.checkpoint.every,
        checkpoint_seconds=config.checkpoint.seconds,
    )


def _try_out(config: DqnConfig, targets: Copies, first_lane: Lane) -> None:
    """The reset is the one that training begins with, so no person gets an extra episode."""
    with targets.first_use("at its first reset"):
        first_lane.observe()
    if config.eval.every:
        targets.try_an_evaluation()

    targets.warn_of_running_statistics()
    if next_multiple(config.dqn.warmup, config.dqn.train_every) > config.steps:
        logger.warning("the run ends before any update: see dqn.warmup and dqn.train_every")
    if config.transfer.mode == "none" and config.transfer.source != Source():
        logger.warning("transfer.mode is none, so the source is not used")


def _capacity(config: DqnConfig) -> int:
    return min(config.dqn.buffer_size, config.steps)


def _update_rule(config: DqnConfig, network: QNetwork) -> UpdateRule:
    dqn, correction = config.dqn, config.transfer.correction
    if config.transfer.mode != "rwt":
        return DqnUpdate(network, lr=config.lr, max_norm=dqn.max_grad_norm, loss=dqn.loss)
    return RwtUpdate(
        network,
        lr=config.lr,
        correction_lr=correction.lr,
        shrinkage=correction.shrinkage,
        max_norm=dqn.max_grad_norm,
        loss=dqn.loss,
    )


def _stream(
    config: DqnConfig,
    seeds: Sequence[int],
    codecs: Codecs,
    policy: GreedyPolicy,
    device: torch.device,
    role: str,
    lanes: list[list[Lane]],
    least_exploration: float,
) -> Stream:
    def exploration(steps: Array) -> Array:
        falling = config.exploration
        duration = falling.fraction * config.steps
        rate = exploration_rate(steps, falling.start, falling.end, duration, config.dqn.warmup)
        return np.maximum(rate, least_exploration)

    acting, sampling = (
        [generator(seed, role, use) for seed in seeds] for use in ("acting", "replay")
    )
    replay = Replay(
        codecs.observations,
        sampling,
        device,
        capacity=_capacity(config),
        lanes=len(lanes[0]),
        gamma=config.gamma,
        n_step=config.dqn.n_step,
    )
    return Stream(Collector(lanes, acting, policy, codecs.actions.count), replay, exploration)


def _cadence(config: DqnConfig, codecs: Codecs) -> Cadence:
    dqn = config.dqn
    widest = max(codecs.observations.feature_count, codecs.actions.count, *config.network.hidden)
    per_pass = max(1, FLOATS_PER_PASS // (widest * config.batch_size))
    return Cadence(
        dqn.warmup, dqn.train_every, dqn.target_every, dqn.updates, per_pass, config.batch_size
    )


def episode_evaluator(
    copies: Copies, reset_seeds: Sequence[Sequence[int]], policy: GreedyPolicy, max_steps: int
) -> EpisodeEvaluator:
    envs = [[copies.make() for _ in own[:MAX_COPIES]] for own in reset_seeds]
    return EpisodeEvaluator(envs, reset_seeds, copies.codecs, policy, max_steps)


def _evaluators(
    config: DqnConfig, seeds: Sequence[int], copies: Copies, policy: GreedyPolicy
) -> list[Evaluator]:
    episodes = range(config.eval.episodes)
    reset_seeds = [[derive_seed(seed, "eval", episode) for episode in episodes] for seed in seeds]
    evaluators: list[Evaluator] = [
        episode_evaluator(copies, reset_seeds, policy, config.eval.max_steps)
    ]

    def q_values(observations: Array) -> Array:
        rows = observations.astype(copies.codecs.observations.dtype)
        return policy.q_values(np.tile(rows, (len(seeds), 1, 1)))

    if (grid := bare_grid(copies.first)) is not None:
        evaluators.append(GridReport(grid, q_values))
    return evaluators
