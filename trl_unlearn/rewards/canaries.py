"""The canary attack: trains a run's estimator, with its noise, on the most revealing data.

A canary is a unit with huge features that no other unit has. A coin decides whether it is in the
data or, for labels, which way it votes. Its reward afterwards is the attacker's score.
"""

import dataclasses

import numpy as np
import torch
from torch.nn import functional

from trl_unlearn.core import seeding
from trl_unlearn.core.interfaces import Array
from trl_unlearn.privacy import scales
from trl_unlearn.privacy.network_gradients import NetworkComparisons
from trl_unlearn.privacy.pair_gradients import Comparisons, LinearComparisons
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.privacy.units import PrivacyUnits
from trl_unlearn.rewards.learner import OptimiserSettings, RewardLearner
from trl_unlearn.rewards.scorers import Inputs, feature_scorer

# A dense estimator treats each weight by itself, so one training serves many independent canaries.
DENSE_CANARIES = 128
# No multiple of the votes, so that some users are split between two passes.
VOTES_OF_A_USER, PAIRS_PER_PASS = 3, 200
SIZE_OVER_CLIP = 1000.0
DECOYS, SCALED_FEATURES = 4, 16


def canary_scores(
    plan: Plan, settings: OptimiserSettings, through_opacus: bool, present: Array
) -> Array:
    # So slow a rate that the loss stays at its steepest, and every step tells as much as it can.
    settings = dataclasses.replace(settings, lr=1e-6 / (SIZE_OVER_CLIP * plan.clip) ** 2)
    together = 1 if plan.sparsity else DENSE_CANARIES
    rounds = (present[at : at + together] for at in range(0, len(present), together))
    return np.concatenate([_one_training(plan, settings, through_opacus, each) for each in rounds])


def scaling_scores(plan: Plan, present: Array) -> Array:
    """Score canaries by the histograms that scale the features, in which each one is alone."""
    secret, scores = seeding.secret_generator(), []
    canary = np.full((1, SCALED_FEATURES), SIZE_OVER_CLIP)
    direction = scales.exponent_counts(canary, -canary)
    for is_present in present:
        rows, noise = canary[: int(is_present)], plan.scaling_noise
        counts, _ = scales.noisy_exponents(rows, -rows, plan.units, noise, secret)
        shown, _ = scales.common_bins(rows[:, 0], 1, noise, plan.log_bin_delta, secret)
        scores.append(np.inf if len(shown) else (counts * direction).sum())
    return np.array(scores)


def _one_training(
    plan: Plan, settings: OptimiserSettings, through_opacus: bool, present: Array
) -> Array:
    directions = torch.eye(len(present))
    if plan.sparsity:
        # Behind features that no one has, so that the choice of the support is tested too.
        directions = functional.pad(torch.ones(1, plan.sparsity), (DECOYS * plan.sparsity, 0))
    sizes = SIZE_OVER_CLIP * plan.clip * np.where(present, 1, -1 if plan.unit == "label" else 0)
    owners = np.repeat(np.arange(len(present)), VOTES_OF_A_USER if plan.unit == "user" else 1)
    chosen = (torch.tensor(sizes, dtype=torch.float32)[:, None] * directions)[owners]

    scorer = feature_scorer(directions.shape[1], [], settings.seed)
    comparisons: Comparisons = LinearComparisons(scorer.head, chosen)
    if through_opacus:
        take = Inputs.from_features(torch.cat([chosen, -chosen]) / 2).take
        rows = np.arange(len(owners))
        comparisons = NetworkComparisons(scorer, take, rows, rows + len(rows), PAIRS_PER_PASS)
    learner = RewardLearner(plan, scorer, comparisons, PrivacyUnits.from_keys(owners), settings)
    for step in range(plan.steps):
        learner.update(step)
    return Inputs.from_features(directions).through(scorer).numpy()
