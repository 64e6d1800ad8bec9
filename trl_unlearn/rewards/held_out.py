"""Held-out metrics with noise, so that they protect the held-out votes as training does its own."""

import math

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.preferences import preference_loss
from trl_unlearn.privacy.plan import Plan

# A unit's mean loss counts up to this far above that of a coin.
COIN_LOSS, LOSS_REACH = math.log(2), 2.0
# The weight of the loss and of the baseline, beside the accuracy's 1, in sharing the noise.
MINOR = 0.5


def unit_sums(margins: Tensor, by_length: Tensor | None, owners: Array) -> Array:
    """Sum each unit's shares of right and wrong votes, its loss, and any baseline's lead.

    A unit's first two entries add up to 1, and each other is within `MINOR` of 0.
    """

    def means(values: Tensor) -> Array:
        return np.bincount(owners, values.double().numpy()) / np.bincount(owners)

    margins = torch.nan_to_num(margins)
    right = (1 + means(margins.sign())) / 2
    loss = (means(preference_loss(margins)) - COIN_LOSS) / LOSS_REACH
    columns = [right, 1 - right, MINOR * loss.clip(-1, 1)]
    if by_length is not None:
        columns.append(MINOR * means(by_length.sign()))
    return np.array([column.sum() for column in columns])


def sensitivity(entries: int, plan: Plan) -> float:
    """Return how far one unit moves `unit_sums`: in the L1 norm if delta is 0, or else in L2."""
    bound = np.linalg.norm([1.0] + [MINOR] * (entries - 2), 1 if plan.is_pure else 2)
    return float(bound) * (2 if plan.unit == "label" else 1)  # A swap removes a vote and adds one.


def private_metrics(
    margins: Tensor,
    by_length: Tensor | None,
    owners: Array,
    plan: Plan,
    step: int,
    secret: np.random.Generator,
) -> dict[str, float]:
    """Return noisy means over the units, each of which counts once however many votes it has."""
    sums, share = unit_sums(margins, by_length, owners), plan.evaluation_share(step)
    scale = plan.held_out_noise * sensitivity(len(sums), plan)
    if plan.is_pure:
        noisy, spread = secret.laplace(sums, scale / share), math.sqrt(2) * scale / share
    else:
        noisy = secret.normal(sums, spread := scale / math.sqrt(share))

    right, wrong, loss, *lead = noisy.tolist()
    units = max(right + wrong, spread)

    def mean(total: float) -> float:
        return min(max(total / units, -1.0), 1.0)

    accuracy = (1 + mean(right - wrong)) / 2
    metrics = {
        "accuracy": accuracy,
        "accuracy_noise": min(0.5, spread * math.hypot(accuracy, 1 - accuracy) / units),
        "loss": max(0.0, COIN_LOSS + LOSS_REACH * mean(loss / MINOR)),
    }
    if lead:
        metrics["longer_wins"] = (1 + mean(lead[0] / MINOR)) / 2
    return metrics
