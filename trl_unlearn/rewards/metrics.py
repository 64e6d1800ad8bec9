"""How well rewards rank held-out pairs."""

import torch
from torch import Tensor

from trl_unlearn.core.preferences import Preferences
from trl_unlearn.ops.preferences import accuracy, preference_loss


def margins_of(rewards: Tensor, preferences: Preferences) -> tuple[Tensor, Tensor | None]:
    """Return each pair's margin in `rewards`, which has one for each item, and in text length."""

    def margins(values: Tensor) -> Tensor:
        return values[preferences.chosen] - values[preferences.rejected]

    if not isinstance(preferences.items, list):
        return margins(rewards.cpu()), None
    lengths = torch.tensor([len(each.reply_text) for each in preferences.items])
    return margins(rewards.cpu()), margins(lengths)


def ranking_metrics(rewards: Tensor, preferences: Preferences) -> dict[str, float]:
    """Return exact metrics. Texts also get the baseline that the longer reply wins."""
    ours, by_length = margins_of(rewards, preferences)
    metrics = {"accuracy": accuracy(ours), "loss": float(preference_loss(ours).mean())}
    if by_length is not None:
        metrics["longer_wins"] = accuracy(by_length)
    return metrics
