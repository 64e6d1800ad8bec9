"""Builds the job that a DQN config describes."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch

from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.api.environments import Copies
from trl_unlearn.api.models import build_network, describe_model
from trl_unlearn.api.provided import Provided
from trl_unlearn.api.setup import Setup, plain_schedule
from trl_unlearn.api.workshop import Workshop
from trl_unlearn.configs.dqn import DqnConfig, Source
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, Evaluator, Policy
from trl_unlearn.core.people import Admits, Queue, Roster
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.envs.grid import RandomRewardGrid
from trl_unlearn.envs.grid_report import GridReport, bare
from trl_unlearn.evaluation.episodes import MAX_COPIES, EpisodeEvaluator
from trl_unlearn.ops.schedules import next_multiple
from trl_unlearn.training.online import OnlineJob
from trl_unlearn.training.shipping import Shipping

logger = logging.getLogger(__name__)

LABELS = {"rwt": "RWT-DQN", "pool": "pooled DQN", "none": "DQN"}


def assemble_agents(
    config: DqnConfig,
    seeds: Sequence[int],
    provided: Provided,
    admits: Admits,
    device: torch.device,
    cleanup: ExitStack,
    is_new: bool,
) -> Setup:
    """A mistake in the set-up shows here, before a file is written."""
    roster = require_people(Roster(config.roster, admits))
    targets = Copies(provided.target_factory(config), "env", cleanup)
    capacity = min(config.dqn.buffer_size, config.steps)
    shop = Workshop(config, targets.codecs, device, config.steps, capacity)
    shop.require_memory(len(seeds))

    description = describe_model(config, targets.codecs)
    network = build_network(description, seeds, provided).to(device)
    learner, names = shop.learner(network), [f"seed {seed}" for seed in seeds]

    lanes = shop.target_lanes(targets, [Queue(roster, seed) for seed in seeds], names)
    if is_new:
        # The reset is the one that training begins with, so no person gets an extra episode.
        with targets.first_use("at its first reset"):
            lanes[0][0].observe()
        try_out(config, targets, config.steps)
    target, source = shop.stream("target", seeds, network, lanes), None
    if config.transfer.mode != "none":
        sources = Copies(provided.source_factory(config), "transfer.source", cleanup)
        sources.require_spaces_of(targets.codecs, "env")
        lanes = shop.source_lanes(sources, seeds, names)
        if is_new:
            with sources.first_use("at its first reset"):
                lanes[0][0].observe()
        source = shop.stream("source", seeds, network, lanes)

    policy = GreedyPolicy(network, device)
    evaluators = make_evaluators(config, seeds, targets, policy) if config.eval.every else []
    shipping = Shipping(learner, description, config.eval.keep_best)
    job = OnlineJob(names, learner, target, source, shop.cadence, evaluators, shipping)
    schedule = plain_schedule(config, min(1000, max(1, config.steps // 100)))
    return Setup(job, schedule, LABELS[config.transfer.mode])


def require_people(roster: Roster) -> Roster:
    if roster.is_empty:
        raise UserError("no one would be left in the roster")
    return roster


def try_out(config: DqnConfig, targets: Copies | None, member_steps: int) -> None:
    if targets and config.eval.every:
        targets.try_an_evaluation()
    if targets:
        targets.warn_of_running_statistics()
    if next_multiple(config.dqn.warmup, config.dqn.train_every) > member_steps:
        logger.warning("the run ends before any update: see dqn.warmup and dqn.train_every")
    if config.transfer.mode == "none" and config.transfer.source != Source():
        logger.warning("transfer.mode is none, so the source is not used")


def episode_evaluator(
    copies: Copies,
    reset_seeds: Sequence[Sequence[int]],
    policy: Policy,
    max_steps: int,
    cut_is_expected: bool = False,
) -> EpisodeEvaluator:
    envs = [[copies.make() for _ in own[:MAX_COPIES]] for own in reset_seeds]
    return EpisodeEvaluator(envs, reset_seeds, copies.codecs, policy, max_steps, cut_is_expected)


def evaluation_seeds(seed: int, episodes: int) -> list[int]:
    return [derive_seed(seed, "eval", episode) for episode in range(episodes)]


def make_evaluators(
    config: DqnConfig, seeds: Sequence[int], copies: Copies, policy: Policy
) -> list[Evaluator]:
    reset_seeds = [evaluation_seeds(seed, config.eval.episodes) for seed in seeds]
    evaluators: list[Evaluator] = [
        episode_evaluator(copies, reset_seeds, policy, config.eval.max_steps)
    ]

    def q_values(observations: Array) -> Array:
        rows = observations.astype(copies.codecs.observations.dtype)
        return policy.q_values(np.tile(rows, (len(seeds), 1, 1)))

    if type(grid := bare(copies.first)) is RandomRewardGrid:
        evaluators.append(GridReport(grid, q_values))
    return evaluators
