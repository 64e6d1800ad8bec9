"""Reads a reward run's pairs: from its own copy, the user's files, or the generator."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch

from trl_unlearn.configs.common import DataPath
from trl_unlearn.configs.reward import DpoConfig, RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.format_1.ids import settled_by_file
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.people import UserFilter, is_place_number
from trl_unlearn.core.preferences import Preferences
from trl_unlearn.data import generated
from trl_unlearn.data.exchanges import with_whole_replies
from trl_unlearn.data.id_columns import USUAL_COLUMN
from trl_unlearn.data.ids import check_files, require_ids_in_both_or_neither, require_none_alike
from trl_unlearn.data.preferences import read_preferences
from trl_unlearn.data.stored import load_preferences, save_preferences
from trl_unlearn.data.vote_columns import VoteColumns
from trl_unlearn.methods.base import StoredRun, UserFile
from trl_unlearn.methods.reward.simulated_votes import segment_preferences
from trl_unlearn.methods.splits import file_keys, require_a_copy
from trl_unlearn.store.run_folder import RunFolder

SPLITS = ("train", "test")


def _path(config: RewardConfig, split: str) -> DataPath | None:
    return config.data.path if split == "train" else config.data.test_path


def find_splits(
    config: RewardConfig, folder: RunFolder | None, user_filter: UserFilter
) -> dict[str, Preferences]:
    """Return the `train` pairs and any `test` pairs, which may be empty, with their ids settled."""
    data = config.data
    if folder and (folder.pairs("train").exists() or folder.model.exists()):
        found = {split: find_pairs(config, split, folder, user_filter) for split in SPLITS}
        return {split: pairs for split, pairs in found.items() if pairs is not None}
    splits = {
        split: _read(config, split) if _path(config, split) else _generate(config, split)
        for split in SPLITS
        if _path(config, split) or data.path is None
    }
    train, test = splits["train"], splits.get("test")
    if data.path and test is not None and not (train.is_named and data.test_is_public):
        named = bool(train.is_named), bool(test.is_named)
        require_ids_in_both_or_neither(data.path, data.test_path, named)
    people = {
        str(_path(config, split) or "the generated data"): set(pairs.owners)
        for split, pairs in splits.items()
        if split == "train" or (pairs.is_named and data.test_path)
    }
    check_files(people, user_filter, bool(train.is_named), data.user_column)
    kept = {split: _filtered(pairs, split, user_filter) for split, pairs in splits.items()}
    if data.path and config.privacy.epsilon is not None:
        _require_protectable(config, kept)
    return kept


def _require_protectable(config: RewardConfig, splits: dict[str, Preferences]) -> None:
    """Refuse files of which a private run's claim would be empty or untrue."""
    data, train, test = config.data, splits["train"], splits.get("test")
    is_public = data.test_is_public
    if is_public and test and len(train) <= len(test) and _votes(train) <= _votes(test):
        raise UserError(
            f"data.test_is_public would declare the training file public: {data.test_path} has "
            f"every vote of {data.path}"
        )
    if config.privacy.unit in ("auto", "user") and not data.exact_spelling:
        for split, pairs in splits.items():
            if split == "train" or not is_public:
                require_none_alike(_path(config, split), pairs.users)


def _votes(pairs: Preferences) -> Counter[tuple[object, object]]:
    """Count the votes by what they say, whatever their order and whoever gave them."""
    items = pairs.items
    keys = items if isinstance(items, list) else [hash(row.tobytes()) for row in items]
    return Counter((keys[a], keys[b]) for a, b in zip(pairs.chosen, pairs.rejected, strict=True))


def find_pairs(
    config: RewardConfig, split: str, folder: RunFolder | None, user_filter: UserFilter
) -> Preferences | None:
    """Return the `train` or `test` pairs. A trained run never reads the user's files again."""
    if _path(config, split) is None:
        return None if config.data.path else _filtered(_generate(config, split), split, user_filter)
    if folder and (folder.pairs(split).exists() or folder.model.exists()):
        return load_preferences(folder.pairs(split))
    return _filtered(_read(config, split), split, user_filter)


def counts_of(pairs: Preferences) -> dict[str, int]:
    return {"pairs": len(pairs), "users": len(set(pairs.users))} | pairs.counts


def as_scored(config: RewardConfig, pairs: Preferences) -> Preferences:
    """Return the pairs as the run's model reads them. A policy scores only their replies."""
    return with_whole_replies(pairs) if isinstance(config, DpoConfig) else pairs


def vote_columns(config: RewardConfig, is_training: bool = False) -> VoteColumns:
    return VoteColumns(config.data.columns.named, config.data.winners.named, is_training)


def _read(config: RewardConfig, split: str) -> Preferences:
    return read_preferences(
        config.table(_path(config, split)).with_split(split),
        texts=config.reward.backbone is not None,
        columns=vote_columns(config, is_training=split == "train"),
        user_column=config.data.user_column,
        # Numbering the rows in place of a missing column would protect a vote, and not a person.
        needs_users=split == "train" and config.privacy.unit == "user",
        seeks_users=split == "train" or not config.data.test_is_public,
        precise=config.scales_features,
    )


def _filtered(pairs: Preferences, split: str, user_filter: UserFilter) -> Preferences:
    """Keep the filter's people. A held-out row without an id is no one's, so it stays."""
    if (split == "test" and not pairs.is_named) or all(map(user_filter, set(pairs.owners))):
        return pairs
    if not len(rest := pairs.only(user_filter)) and split == "train":
        raise UserError(f"no one would be left in the {split} pairs")
    return rest


def stored_pairs(config: RewardConfig, split: str, folder: RunFolder) -> Preferences:
    """Load the run's copy. If it does not say whether its ids are real, the config or file may."""
    pairs, column = load_preferences(folder.pairs(split)), config.data.user_column
    if pairs.is_named is not None:
        return pairs
    if split == "train" and (config.privacy.unit == "user" or column != USUAL_COLUMN):
        return replace(pairs, is_named=True)
    path, texts = config.table(_path(config, split)), isinstance(pairs.items, list)
    read = functools.partial(read_preferences, path, texts=texts, precise=config.scales_features)
    return settled_by_file(pairs, column, lambda by: read(user_column=by))


def remaining_pairs(
    config: RewardConfig, split: str, folder: RunFolder, user_filter: UserFilter
) -> Preferences:
    """Return the run's copy of a file as it is after a deletion."""
    pairs = stored_pairs(config, split, folder)
    rest = _filtered(pairs, split, user_filter)
    # Counts that were stored without their owners may include these people's.
    return rest.only(bool) if pairs.is_named or split == "train" else rest


def keep_pairs(config: RewardConfig, splits: dict[str, Preferences], folder: RunFolder) -> None:
    folder.make_private()
    for split, preferences in splits.items():
        if _path(config, split) and not folder.pairs(split).exists():
            save_preferences(folder.pairs(split), preferences)


def _generated_pairs(config: RewardConfig, split: str) -> int:
    return max(1, config.data.generate.pairs // (1 if split == "train" else 4))


def _generate(config: RewardConfig, split: str) -> Preferences:
    how, pairs = config.data.generate, _generated_pairs(config, split)
    if how.env is not None:
        return segment_preferences(how, split, pairs)
    if config.reward.backbone is not None:
        return generated.text_preferences(how.seed, split, pairs, how.users)
    require_memory(16 * pairs * how.features, torch.device("cpu"), "data.generate")
    weights = generated.true_weights(how.seed, how.features, how.nonzero)
    return generated.feature_preferences(how.seed, split, pairs, how.users, weights)


def voters(run: StoredRun[RewardConfig], asked: frozenset[str]) -> Iterator[UserFile]:
    """List whose votes a run holds. Generated people are listed only if they are `asked` for."""
    folder, config, asked = run.folder, run.config, frozenset(filter(run.user_filter, asked))
    for split, key in file_keys(config).items():
        if _path(config, split) is None:
            pairs, people = _generated_pairs(config, split), config.data.generate.users
            users = (user for user in filter(is_place_number, asked) if int(user) < people)
            votes = Counter({user: len(range(int(user), pairs, people)) for user in users})
            yield UserFile(key, +votes)  # Without those who have none.
        else:
            require_a_copy(folder, folder.pairs(split))
            held = stored_pairs(config, split, folder)
            owners = held.owners if held.is_named or split == "train" else ()
            yield UserFile(key, Counter(owners), held.is_named)
