"""Builds the evaluators that measure an agent's policy during training."""

from collections.abc import Sequence

import numpy as np

from trl_unlearn.agents.mentor.gate import action_values
from trl_unlearn.agents.planning.bases import is_one_category
from trl_unlearn.configs.agents import ActingConfig, AgentConfig
from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.interfaces import Array, Evaluator, Mentor, Policy
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.envs.grid import RandomRewardGrid
from trl_unlearn.envs.grid_report import GridReport, bare
from trl_unlearn.envs.model_report import ModelReport
from trl_unlearn.envs.models import scorable_model
from trl_unlearn.methods.rl.collectors import batched_task
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.rollout.evaluation import MAX_COPIES, EpisodeEvaluator

# A network reads each of them as a one-hot row, so the cost is their square.
MAX_SCORED_STATES = 2_000


def episode_evaluator(
    env_factory: EnvFactory,
    reset_seeds: Sequence[Sequence[int]],
    policy: Policy,
    max_steps: int,
    cut_is_expected: bool = False,
    mentor: Mentor | None = None,
) -> EpisodeEvaluator:
    envs = [[env_factory.make() for _ in own[:MAX_COPIES]] for own in reset_seeds]
    return EpisodeEvaluator(
        envs, reset_seeds, env_factory.codecs, policy, max_steps, cut_is_expected, mentor
    )


def evaluation_seeds(seed: int, episodes: int) -> list[int]:
    return [derive_seed(seed, "eval", episode) for episode in range(episodes)]


def make_evaluators(
    config: ActingConfig,
    seeds: Sequence[int],
    env_factory: EnvFactory,
    policy: Policy,
    mentor: Mentor | None = None,
) -> list[Evaluator]:
    """Return an evaluator that plays episodes, and an exact one if the task's model is known."""
    reset_seeds = [evaluation_seeds(seed, config.eval.episodes) for seed in seeds]
    task, most = None, config.eval.max_steps
    if isinstance(config, AgentConfig) and mentor is None:
        count = len(seeds) * min(config.eval.episodes, MAX_COPIES)
        task = batched_task(config.speed.batched, env_factory, count, Backend())
    evaluators: list[Evaluator] = [
        EpisodeEvaluator(task, reset_seeds, env_factory.codecs, policy, most)
        if task
        else episode_evaluator(env_factory, reset_seeds, policy, most, mentor=mentor)
    ]

    if (values := action_values(policy)) is None:
        return evaluators

    def q_values(observations: Array) -> Array:
        rows = observations.astype(env_factory.codecs.observations.dtype)
        return values.q_values(np.tile(rows, (len(seeds), 1, 1)))

    if type(grid := bare(env_factory.first)) is RandomRewardGrid:
        evaluators.append(GridReport(grid, q_values))
    elif is_one_category(env_factory.codecs.observations):
        known = scorable_model(env_factory.first)
        if known and len(known[0].start) <= MAX_SCORED_STATES:
            evaluators.append(ModelReport(*known, q_values))
    return evaluators
