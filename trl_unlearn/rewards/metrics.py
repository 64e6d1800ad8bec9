"""How well rewards rank held-out pairs."""

import torch
from torch import Tensor

from trl_unlearn.core.preferences import Exchange, Preferences
from trl_unlearn.ops.preferences import accuracy, calibration_error, preference_loss

# Two replies are of like length if the longer has at most this many times the characters.
LIKE_LENGTH = 1.2


def margins_of(rewards: Tensor, preferences: Preferences) -> tuple[Tensor, Tensor | None]:
    """Return each pair's margin in `rewards`, which has one for each item, and in text length."""

    def margins(values: Tensor) -> Tensor:
        return values[preferences.chosen] - values[preferences.rejected]

    if not isinstance(preferences.items, list):
        return margins(rewards.cpu()), None
    return margins(rewards.cpu()), margins(_lengths(preferences.items))


def _lengths(items: list[Exchange]) -> Tensor:
    return torch.tensor([len(each.reply_text) for each in items])


def ranking_metrics(rewards: Tensor, preferences: Preferences) -> dict[str, float]:
    """Return exact metrics. Texts also get those that tell a model's merit from their length."""
    ours, by_length = margins_of(rewards, preferences)
    metrics = {"accuracy": accuracy(ours), "loss": float(preference_loss(ours).mean())}
    metrics["calibration_error"] = calibration_error(ours)
    if by_length is not None and isinstance(preferences.items, list):
        metrics["longer_wins"] = accuracy(by_length)
        lengths = _lengths(preferences.items)
        shorter = torch.minimum(lengths[preferences.chosen], lengths[preferences.rejected])
        if (are_alike := shorter + by_length.abs() <= LIKE_LENGTH * shorter).any():
            metrics["like_length_accuracy"] = accuracy(ours[are_alike])
    return metrics


def beaten_by(metrics: dict[str, float]) -> tuple[str, float] | None:
    """Name the best trivial rule, with its accuracy, if the model is under it."""
    rules = {"a coin": 0.5}
    if (longer := metrics.get("longer_wins")) is not None:
        rules |= {'"the longer text wins"': longer, '"the shorter text wins"': 1 - longer}
    name, level = max(rules.items(), key=lambda rule: rule[1])
    return (name, level) if metrics["accuracy"] < level else None
