"""Where a reward run's pairs come from: its own copy, the user's files, or the generator."""

from pathlib import Path

import torch

from trl_unlearn.api.machine import require_memory
from trl_unlearn.api.segments import segment_preferences
from trl_unlearn.configs.reward import Data, RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import Admits
from trl_unlearn.core.preferences import Preferences
from trl_unlearn.data import generated
from trl_unlearn.data.preferences import read_preferences
from trl_unlearn.data.stored import load_preferences, save_preferences
from trl_unlearn.training.run_folder import RunFolder


def _path(config: RewardConfig, split: str) -> str | None:
    return config.data.path if split == "train" else config.data.test_path


def find_pairs(
    config: RewardConfig, split: str, folder: RunFolder | None, admits: Admits
) -> Preferences | None:
    """`split` is train or test. Once a run has trained, the user's files are never read again."""
    path = _path(config, split)
    if path is None:
        if config.data.path:
            return None
        made = _generate(config, split)
        if not all(map(admits, set(made.users))) and not len(made := made.only(admits)):
            raise UserError(f"no one would be left in the {split} pairs")
        return made
    if folder and folder.pairs(split).exists():
        return load_preferences(folder.pairs(split))
    if folder and folder.model.exists():
        raise UserError(f"{folder.pairs(split)} is missing")
    # Numbering the rows in place of a missing column would protect a vote, and not a person.
    names_users = config.privacy.unit == "user" or config.data.user_column != Data().user_column
    return read_preferences(
        Path(path).expanduser(),
        texts=config.reward.backbone is not None,
        user_column=config.data.user_column,
        needs_users=split == "train" and names_users,
        admits=admits,
    )


def keep_pairs(config: RewardConfig, splits: dict[str, Preferences], folder: RunFolder) -> None:
    folder.make_private()
    for split, preferences in splits.items():
        if _path(config, split) and not folder.pairs(split).exists():
            save_preferences(folder.pairs(split), preferences)


def _generate(config: RewardConfig, split: str) -> Preferences:
    how = config.data.generate
    pairs = how.pairs if split == "train" else max(1, how.pairs // 4)
    if how.env is not None:
        return segment_preferences(how, split, pairs)
    if config.reward.backbone is not None:
        return generated.text_preferences(how.seed, split, pairs, how.users)
    require_memory(16 * pairs * how.features, torch.device("cpu"), "data.generate")
    weights = generated.true_weights(how.seed, how.features, how.nonzero)
    return generated.feature_preferences(how.seed, split, pairs, how.users, weights)
