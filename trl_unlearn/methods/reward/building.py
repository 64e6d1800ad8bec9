"""Builds the job that a reward config describes."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from trl_unlearn.configs.reward import DpoConfig, RewardConfig
from trl_unlearn.core import seeding
from trl_unlearn.core.guarantees import with_backbones
from trl_unlearn.core.interfaces import Job, Phase
from trl_unlearn.core.preferences import Preferences
from trl_unlearn.core.state import State
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.reward.data import as_scored, counts_of, find_splits, keep_pairs
from trl_unlearn.methods.reward.features import FeatureProblem, Problem
from trl_unlearn.methods.reward.plans import (
    eval_period,
    keep_plan,
    make_plan,
    protected_unit,
    require_as_planned,
    stored_plan,
    warn_of_the_plan,
)
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.privacy.units import PrivacyUnits
from trl_unlearn.rewards.held_out import COIN_LOSS, private_metrics
from trl_unlearn.rewards.job import RewardJob
from trl_unlearn.rewards.learner import OptimiserSettings, RewardLearner
from trl_unlearn.rewards.metrics import beaten_by, margins_of, ranking_metrics
from trl_unlearn.rewards.scorers import Scorer
from trl_unlearn.store.lineage import privacy_behind
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.phase import Preparation
from trl_unlearn.training.runner import Setup
from trl_unlearn.training.trainer import Schedule

if TYPE_CHECKING:
    from trl_unlearn.methods.reward.texts import TextProblem

logger = logging.getLogger(__name__)

# Adam moves each weight by about its rate, so few weights need a higher one to reach the same norm.
ADAM_STEP_NORM = 0.2
UNDER_A_BASELINE = (
    "the held-out accuracy is %.3f, which is under that of %s, %.3f: try more votes, a larger "
    "privacy.epsilon or another model"
)


def build_rewards(context: Context[RewardConfig]) -> Setup:
    config, device, resumed, group = context.config, context.device, context.folder, context.group
    if resumed:
        require_as_planned(resumed, config)
    found = find_splits(config, resumed, context.user_filter)
    splits = {split: as_scored(config, pairs) for split, pairs in found.items() if len(pairs)}
    unit = protected_unit(config, splits["train"])

    problem: FeatureProblem | TextProblem
    if config.reward.backbone is None:
        problem = FeatureProblem(config, splits, device)
    else:
        from trl_unlearn.methods.reward import texts

        problem = texts.TextProblem(config, splits, device, resumed)
    units = _units(config, splits["train"], problem.pair_sizes)
    plan = (resumed and stored_plan(resumed)) or make_plan(
        config, unit, units.count, problem.width, _held_out_kind(config, splits.get("test"), unit)
    )
    if isinstance(problem, FeatureProblem):
        problem = problem.scaled(plan, units, resumed, group)

    def learners() -> list[RewardLearner]:
        return [
            RewardLearner(
                plan, *problem.build(seed), units, tuning(config, seed, problem.width), group
            )
            for seed in context.seeds
        ]

    counts = {split: counts_of(pairs) | problem.counts(split) for split, pairs in splits.items()}
    is_evaluated = "test" in splits and (not plan.is_private or plan.held_out is not None)
    metrics = _evaluator(problem, splits["test"], plan) if is_evaluated else None
    description = {"method": config.method} | problem.description
    behind = privacy_behind(resumed, config) if plan.is_private else []

    def statement(step: int) -> State:
        stated = plan.statement(step)
        if plan.is_private and not plan.count_is_public:
            stated["mostly_noise"] = plan.is_mostly_noise(weights)
        return with_backbones(stated, behind)

    job = RewardJob(learners, metrics, description, _shown_counts(plan, counts), statement)
    weights = sum(map(torch.numel, job.member_state(0)["weights"].values()))
    preparation = None
    if not isinstance(problem, FeatureProblem) and problem.is_frozen:
        used = ["train", *["test"] * is_evaluated]
        preparation = _embedding(problem, job, used, context)

    warns = resumed is None and (group is None or group.is_leader)
    if warns:
        _warn_of_the_data(config)

    def start(folders: Sequence[RunFolder]) -> RewardJob:
        for folder in folders:
            keep_pairs(config, found, folder)
            problem.save_inputs(folder)
            if plan.is_private:
                keep_plan(plan, config, counts, folder)
        if warns and plan.is_private and folders:
            warn_of_the_plan(plan, config, weights)  # It shows the noisy count, now stored.
        return job

    libraries, schedule = ("opacus", *problem.libraries), _schedule(config, plan, is_evaluated)
    label = "language model" if isinstance(config, DpoConfig) else "reward model"
    return Setup(start, schedule, label, libraries, preparation=preparation)


def _embedding(
    problem: "TextProblem", job: RewardJob, splits: list[str], context: Context[RewardConfig]
) -> Preparation:
    def open_in(folders: Sequence[RunFolder]) -> Phase:
        is_private = context.config.privacy.epsilon is not None
        return problem.embedding(splits, is_private, next(iter(folders), None), context.replaced)

    def apply(_job: Job) -> None:
        problem.keep_features()
        job.rebuild()

    return Preparation(open_in, apply)


def _held_out_kind(config: RewardConfig, pairs: Preferences | None, unit: str) -> str | None:
    """Say whether a private run's metrics are `private` or `public`, if it has any."""
    if pairs is None or config.privacy.epsilon is None or config.eval.every == 0:
        return None
    if config.data.test_is_public:
        return "public"
    if unit != "user" or pairs.is_named:
        return "private"
    logger.warning("the held-out votes have no ids to protect people by, so they are not used")
    return None


def _shown_counts(plan: Plan, exact: State) -> State:
    """Return the counts that the summary may show."""
    if not plan.is_private:
        return exact
    if plan.count_is_public:
        return {}
    name = "users" if plan.unit == "user" else "pairs"
    return {"train": {name if plan.unit == "label" else f"estimated_{name}": plan.units}}


def _warn_of_the_data(config: RewardConfig) -> None:
    data = config.data
    if data.path is None:
        if data.generate.env is None:
            logger.warning("there is no data.path, so the model trains on generated votes")
    elif data.test_path is None and config.eval.every != 0:
        logger.warning("there is no data.test_path, so the model is not evaluated")


def tuning(config: RewardConfig, seed: int, width: int | None = None) -> OptimiserSettings:
    """Return the optimiser's settings for a model on `width` features."""
    reward, lr = config.reward, config.first_lr
    is_adam = reward.estimator == "auto" and not reward.sparsity
    if width and config.lr is None and config.scales_features and config.is_linear and is_adam:
        lr = max(lr, ADAM_STEP_NORM / math.sqrt(width))
    return OptimiserSettings(
        lr, reward.estimator == "paper", reward.radius, seed, reward.weight_decay
    )


def _units(config: RewardConfig, pairs: Preferences, sizes: np.ndarray) -> PrivacyUnits:
    if protected_unit(config, pairs) == "user" and config.privacy.epsilon is not None:
        most = config.privacy.votes_per_user if config.mechanism == "dp_sgd" else None
        return _people(pairs, most)
    # Numbered by size, so that the pairs in one pass need little padding.
    return PrivacyUnits.from_keys(np.argsort(np.argsort(sizes, kind="stable")))


def _people(pairs: Preferences, most_sampled: int | None = None) -> PrivacyUnits:
    """Make each id a unit. With two people in one, either could move the sum by twice the clip."""
    number_of = {user: number for number, user in enumerate(dict.fromkeys(pairs.users))}
    return PrivacyUnits.from_keys(np.array([number_of[user] for user in pairs.users]), most_sampled)


def _evaluator(
    problem: Problem, pairs: Preferences, plan: Plan
) -> Callable[[nn.Module, int], dict[str, float]]:
    owners = _people(pairs).owners if plan.unit == "user" else np.arange(len(pairs))
    secret = seeding.secret_generator() if plan.held_out == "private" else None

    def evaluate(scorer: nn.Module, step: int) -> dict[str, float]:
        if step == 0 and secret is not None:
            # No budget pays for a look. But a head of zeros ties every pair, whatever the votes,
            # and so does a policy that is still its backbone.
            is_tied = not (isinstance(scorer, Scorer) and scorer.head.weight.cpu().any())
            return {"eval/accuracy": 0.5, "eval/loss": COIN_LOSS} if is_tied else {}
        rewards = problem.test_rewards(scorer)
        if secret is None:
            metrics = ranking_metrics(rewards, pairs)
        else:
            metrics = private_metrics(*margins_of(rewards, pairs), owners, plan, step, secret)
        if step == plan.steps and (baseline := beaten_by(metrics)):
            logger.warning(UNDER_A_BASELINE, metrics["accuracy"], *baseline)
        return {f"eval/{name}": value for name, value in metrics.items()}

    return evaluate


def _schedule(config: RewardConfig, plan: Plan, is_evaluated: bool) -> Schedule:
    return Schedule(
        steps=plan.steps,
        log_every=config.log.every or max(1, plan.steps // 10),
        eval_every=eval_period(config) if is_evaluated else 0,
        **config.checkpoint.for_schedule,
        is_private=plan.is_private,
        is_timed=not plan.is_private,  # The speed tells how many votes there are.
    )
