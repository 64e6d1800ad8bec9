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
from trl_unlearn.envs.masks import masks_by_state
from trl_unlearn.envs.models import bare, scorable_model
from trl_unlearn.envs.reports import GridReport, ModelReport
from trl_unlearn.methods.rl.collectors import batched_task
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.ops.planning import Mdp
from trl_unlearn.rollout.evaluation import MAX_COPIES, EpisodeEvaluator

# A network reads each of them as a one-hot row, so the cost is their square.
MAX_SCORED_STATES = 2_000


def evaluation_seeds(seed: int, episodes: int) -> list[int]:
    return [derive_seed(seed, "eval", episode) for episode in range(episodes)]


def exact_model(env_factory: EnvFactory) -> tuple[Mdp, int] | None:
    """Return the task's MDP and horizon, if they are known, and so is any mask of each state."""
    known, has_mask = scorable_model(env_factory.first), env_factory.codecs.observations.mask
    return None if known and has_mask and masks_by_state(env_factory.first) is None else known


def make_evaluators(
    config: ActingConfig,
    seeds: Sequence[int],
    env_factory: EnvFactory,
    policy: Policy,
    mentor: Mentor | None,
) -> list[Evaluator]:
    """Return an evaluator that plays episodes, and an exact one if the task's model is known."""
    if not config.eval.every:
        return []
    resets = [evaluation_seeds(seed, config.eval.episodes) for seed in seeds]
    task, copies = None, min(config.eval.episodes, MAX_COPIES)
    if isinstance(config, AgentConfig) and mentor is None:
        task = batched_task(config.speed.batched, env_factory, len(seeds) * copies, Backend())
    envs = task or [[env_factory.make() for _ in range(copies)] for _ in seeds]
    codecs, max_steps = env_factory.codecs, config.eval.max_steps
    evaluators: list[Evaluator] = [
        EpisodeEvaluator(envs, resets, codecs, policy, max_steps, mentor=mentor)
    ]
    if (values := action_values(policy)) is None:
        return evaluators

    def q_values(observations: Array) -> Array:
        if codecs.observations.appends_mask:
            masks = masks_by_state(env_factory.first)
            assert masks is not None
            observations = np.hstack([observations, masks[observations[:, 0]]])
        rows = observations.astype(codecs.observations.dtype)
        return values.q_values(np.tile(rows, (len(seeds), 1, 1)))

    if type(grid := bare(env_factory.first)) is RandomRewardGrid:
        evaluators.append(GridReport(grid, q_values))
    elif is_one_category(codecs.observations):
        known = exact_model(env_factory)
        if known and len(known[0].start) <= MAX_SCORED_STATES:
            evaluators.append(ModelReport(*known, q_values))
    return evaluators
