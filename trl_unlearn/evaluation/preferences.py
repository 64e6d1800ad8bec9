"""How well rewards rank held-out pairs."""

import torch
from torch import Tensor

from trl_unlearn.core.preferences import Preferences
from trl_unlearn.ops.preferences import accuracy, preference_loss


def ranking_metrics(rewards: Tensor, preferences: Preferences) -> dict[str, float]:
    """`rewards` has one for each item. Texts also get the baseline that the longer reply wins."""

    def margins(values: Tensor) -> Tensor:
        return values[preferences.chosen] - values[preferences.rejected]

    ours = margins(rewards.cpu())
    metrics = {"accuracy": accuracy(ours), "loss": float(preference_loss(ours).mean())}
    if isinstance(preferences.items, list):
        lengths = torch.tensor([len(each.reply_text) for each in preferences.items])
        metrics["longer_wins"] = accuracy(margins(lengths))
    return metrics
