"""Builds the job that a reward config describes."""

import functools
import logging
from collections.abc import Sequence

import numpy as np
import torch

from trl_unlearn.api.reward_data import find_pairs, keep_pairs
from trl_unlearn.api.reward_inputs import FeatureProblem, Problem
from trl_unlearn.api.setup import Setup
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import Admits
from trl_unlearn.core.preferences import Preferences
from trl_unlearn.core.state import load_state
from trl_unlearn.evaluation.preferences import ranking_metrics
from trl_unlearn.rewards.job import RewardJob
from trl_unlearn.rewards.learner import RewardLearner, Tuning
from trl_unlearn.rewards.plan import Plan
from trl_unlearn.rewards.scorers import Scorer
from trl_unlearn.rewards.team import Team
from trl_unlearn.rewards.units import Units
from trl_unlearn.training.run_folder import RunFolder
from trl_unlearn.training.trainer import Schedule

logger = logging.getLogger(__name__)


def assemble_rewards(
    config: RewardConfig,
    seeds: Sequence[int],
    admits: Admits,
    device: torch.device,
    resumed: RunFolder | None,
    team: Team | None = None,
) -> Setup:
    """A mistake in the set-up or the data shows here, before a file is written."""
    found = {split: find_pairs(config, split, resumed, admits) for split in ("train", "test")}
    splits = {split: pairs for split, pairs in found.items() if pairs is not None}

    problem: Problem
    if config.reward.backbone is None:
        problem = FeatureProblem(config, splits, device)
    else:
        from trl_unlearn.api.reward_texts import TextProblem

        problem = TextProblem(config, splits, device, resumed)
    units = _units(config, splits["train"], problem.pair_sizes)
    if resumed and resumed.checkpoint.exists():
        # The noise that the steps so far had, whatever this version would calibrate.
        plan = Plan(**load_state(resumed.checkpoint, tensors=False)["job"]["plan"])
    else:
        plan = make_plan(config, units.count, problem.width)

    learners = [
        RewardLearner(plan, *problem.build(seed), units, tuning(config, seed), team)
        for seed in seeds
    ]
    counts = {
        split: {"pairs": len(pairs), "users": len(set(pairs.users))}
        | pairs.counts
        | problem.counts(split)
        for split, pairs in splits.items()
    }
    held_out = functools.partial(_held_out, problem, splits["test"]) if "test" in splits else None
    job = RewardJob(learners, held_out, {"method": config.method} | problem.description, counts)

    if resumed is None and (team is None or team.leads):
        _warn_of_the_data(config)

    def furnish(folder: RunFolder) -> None:
        keep_pairs(config, splits, folder)
        problem.furnish(folder)

    return Setup(
        job,
        _schedule(config, plan, "test" in splits),
        "reward model",
        furnish,
        ("opacus", *problem.libraries),
    )


def _warn_of_the_data(config: RewardConfig) -> None:
    data = config.data
    if data.path is None:
        if data.generate.env is None:
            logger.warning("there is no data.path, so the model trains on generated votes")
    elif data.test_path is None and config.eval.every != 0:
        logger.warning("there is no data.test_path, so the model is not evaluated")
    elif data.path == data.test_path and config.privacy.epsilon is not None:
        logger.warning("data.test_path is the training file, and metrics on it are not private")


def tuning(config: RewardConfig, seed: int) -> Tuning:
    reward = config.reward
    return Tuning(
        config.first_lr, reward.estimator == "paper", reward.radius, seed, reward.weight_decay
    )


def _units(config: RewardConfig, pairs: Preferences, sizes: np.ndarray) -> Units:
    if config.privacy.unit == "user" and config.privacy.epsilon is not None:
        numbers: dict[str, int] = {}
        return Units.from_keys(
            np.array([numbers.setdefault(user, len(numbers)) for user in pairs.users])
        )
    # Numbered by size, so that the pairs in one pass need little padding.
    return Units.from_keys(np.argsort(np.argsort(sizes, kind="stable")))


def make_plan(config: RewardConfig, units: int, width: int) -> Plan:
    privacy, sparsity = config.privacy, config.reward.sparsity
    if config.mechanism in ("none", "randomised_response"):
        delta = 0.0
    elif (delta := privacy.delta or min(1e-5, 0.1 / units)) * units >= 1:
        logger.warning(
            "privacy.delta=%g is not below 1/%d, so it would allow one %s to be exposed outright",
            delta,
            units,
            privacy.unit,
        )
    if config.mechanism == "disjoint_batches" and config.updates > units:
        raise UserError(f"steps={config.updates} is more batches than there are units ({units})")
    return Plan(
        mechanism=config.mechanism,
        unit=privacy.unit,
        budget=privacy.epsilon,
        delta=delta,
        units=units,
        steps=config.updates,
        sample_rate=min(1.0, (config.batch_size or units) / units),
        clip=privacy.clip,
        sparsity=sparsity and min(sparsity, width),
    ).calibrated()


def _held_out(problem: Problem, pairs: Preferences, scorer: Scorer) -> dict[str, float]:
    metrics = ranking_metrics(problem.test_rewards(scorer), pairs)
    return {f"eval/{name}": value for name, value in metrics.items()}


def _schedule(config: RewardConfig, plan: Plan, has_test: bool) -> Schedule:
    tenth = max(1, plan.steps // 10)
    eval_every = tenth if config.eval.every is None else config.eval.every
    return Schedule(
        steps=plan.steps,
        log_every=config.log.every or tenth,
        eval_every=eval_every if has_test else 0,
        checkpoint_every=config.checkpoint.period,
        checkpoint_share=config.checkpoint.share,
        checkpoint_seconds=config.checkpoint.seconds,
        is_private=plan.is_private,
    )
