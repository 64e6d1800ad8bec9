"""Reads a Bayesian run's rows: from its own copy, the user's files, or the generator."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, Phase
from trl_unlearn.core.people import UserFilter
from trl_unlearn.core.preferences import Preferences
from trl_unlearn.core.table import Table, digests, fingerprints, is_text, mix
from trl_unlearn.data import generated
from trl_unlearn.data.features import ColumnLayout, feature_chunks, read_features
from trl_unlearn.data.ledger import ids_like, is_hashed, ledger_of
from trl_unlearn.data.preferences import read_preferences
from trl_unlearn.data.stored import load_table, save_table
from trl_unlearn.data.tables import column_name
from trl_unlearn.data.vote_columns import VoteColumns
from trl_unlearn.methods.base import UNREADABLE, StoredRun, UserFile
from trl_unlearn.methods.splits import file_keys, require_a_copy
from trl_unlearn.store.run_folder import RunFolder

if TYPE_CHECKING:
    from trl_unlearn.rewards.embedding import Embedder

logger = logging.getLogger(__name__)

TEXTS = "texts"
GENERATED_FEATURES, VOTES_PER_PERSON = 20, 10


class Trained(NamedTuple):
    """How the training file was read: which columns are text, and their `Table.column_styles`."""

    kinds: dict[str, bool]
    has_text_target: bool
    styles: dict[str, list[str]]


def vote_columns(config: BayesConfig, is_training: bool = False) -> VoteColumns:
    data = config.data
    return VoteColumns(data.columns.named, data.winners.named, is_training, data.tool_calls)


class RowReader:
    """Reads and stores a run's tables. Texts are embedded only on request, so few need to be.

    `folder` is the run, once it has its own copy of the backbone.
    """

    def __init__(self, config: BayesConfig, device: torch.device, folder: RunFolder | None) -> None:
        self._config, self._device, self._folder = config, device, folder
        self._target = column_name(config.data.target) if config.data.path else "target"

    @functools.cached_property
    def embedder(self) -> "Embedder":
        from trl_unlearn.rewards.embedding import Embedder

        reward, folder = self._config.reward, self._folder
        assert reward.backbone is not None
        is_stored = folder is not None and (folder.backbone.exists() or folder.model.exists())
        where = folder.backbone.absolute() if folder and is_stored else reward.backbone
        return Embedder(where, reward.max_length, self._device)

    def split(
        self, name: str, like: Trained | None = None, *, is_new: bool = False
    ) -> Table | None:
        """Return everyone's `train` or `test` rows. `is_new` says that training has not begun."""
        data, how = self._config.data, self._config.data.generate
        if data.path is not None:
            path = data.path if name == "train" else data.test_path
            if path is None:
                return None
            return self.read(data.table(path).with_split(name), like, "new" if is_new else "")
        if not self._config.has_votes:
            return generated.points(how.shape, how.seed, name, how.rows)
        made = how.seed, name, how.rows, max(2, how.rows // VOTES_PER_PERSON)
        if self._config.reward.backbone:
            return _votes(generated.text_preferences(*made))
        weights = generated.true_weights(how.seed, GENERATED_FEATURES, GENERATED_FEATURES // 2)
        return _votes(generated.feature_preferences(*made, weights))

    def read(self, file: Any, like: Trained | None, role: str = "") -> Table:
        """Read a file. For any but the training file, `like` says how that one was read.

        `role` is "new" for a file that a run is about to train on, which must not hide its ids, and
        "erased" for rows that will be matched with the run's.
        """
        data, path = self._config.data, self._config.table(file)
        if not self._config.has_votes:
            return read_features(path, self._layout(like, role))
        texts = self._config.reward.backbone is not None
        pairs = read_preferences(
            path,
            texts=texts,
            columns=vote_columns(self._config, is_training=like is None),
            user_column=data.user_column,
            seeks_users=role == "new",
            precise=data.scaling == "robust",
        )
        if left_out := sum(pairs.counts.get(name, 0) for name in ("ties", "equal_pairs")):
            logger.warning("%s: ties and pairs of equal responses are left out: %d", path, left_out)
        table = _votes(pairs)
        if like and not texts and len(table.columns) != len(like.kinds):
            raise UserError(
                f"{path} has {len(table.columns)} features, and the model {len(like.kinds)}"
            )
        return table

    def chunks(self, file: Any, like: Trained) -> Iterator[Table]:
        """Read a later file a bounded number of rows at a time, or votes all at once."""
        if self._config.has_votes:
            return iter([self.read(file, like)])
        return feature_chunks(self._config.table(file), self._layout(like))

    def _layout(self, like: Trained | None, role: str = "") -> ColumnLayout:
        data = self._config.data
        user_column = data.user_column and column_name(data.user_column)
        ignore = list(map(column_name, data.ignore))
        if self._target in (user_column, *ignore):
            raise UserError("data.target is also data.user_column, or in data.ignore")
        return ColumnLayout(
            self._target,
            user_column,
            like and like.kinds | {self._target: like.has_text_target},
            ignore,
            list(map(column_name, data.categories)),
            is_checked=role == "erased",
            seeks_users=role == "new",
            styles=like and like.styles,
        )

    def ready(self, table: Table) -> Table:
        """Replace any texts with the backbone's features."""
        if not self._has_texts(table):
            return table
        return replace(table, columns=feature_columns(self.embedder(table.columns[TEXTS].tolist())))

    def _has_texts(self, table: Table) -> bool:
        return bool(self._config.reward.backbone and TEXTS in table.columns and len(table))

    def embedding(
        self, splits: dict[str, Table]
    ) -> tuple[Phase | None, Callable[[], dict[str, Table]]]:
        """Return the phase that embeds any texts, and a function that gives the splits after it."""
        tokens = {
            name: self.embedder.tokens(table.columns[TEXTS].tolist())
            for name, table in splits.items()
            if self._has_texts(table)
        }
        if not tokens:
            return None, lambda: splits
        phase = self.embedder.phase(tokens, is_kept=self._config.unlearning.keep_rows)

        def embedded(name: str) -> Table:
            features = phase.features(name).cpu().numpy()[tokens[name].places]
            return replace(splits[name], columns=feature_columns(features))

        return phase, lambda: splits | {name: embedded(name) for name in tokens}

    def store(self, splits: dict[str, Table], folder: RunFolder) -> None:
        """Save the splits that the folder lacks, as rows or as ledgers of hashes."""
        folder.make_private()
        if not self._config.unlearning.keep_rows:
            splits = {
                name: ledger_of(each) if each.columns else each for name, each in splits.items()
            }
        for name, table in splits.items():
            if not folder.rows(name).exists():
                save_table(folder.rows(name), table)

    def store_backbone(self, folder: RunFolder) -> None:
        if self._config.reward.backbone and not folder.backbone.exists():
            self.embedder.backbone.keep(folder.backbone)


def stored_splits(config: BayesConfig, folder: RunFolder) -> dict[str, Table]:
    """Load the run's rows or, if it keeps none, its ledgers of their hashes."""
    return {name: load_table(folder.rows(name)) for name in file_keys(config)}


def names_people(table: Table, is_test: bool) -> bool:
    """Whether a table's users are the run's. A held-out row's number is not a training row's."""
    return table.is_named or not is_test


def filtered(table: Table, user_filter: UserFilter, is_test: bool = False) -> Table:
    return table.take(table.owned_by(user_filter)) if names_people(table, is_test) else table


def labelled(table: Table) -> Table:
    return table.take(table.has_target)


def kinds_of(table: Table) -> Trained:
    return Trained(table.kinds, is_text(table.target), table.column_styles())


def feature_columns(features: Array) -> dict[str, Array]:
    return {f"x_{at}": each for at, each in enumerate(np.ascontiguousarray(features.T, float))}


def _votes(pairs: Preferences) -> Table:
    if isinstance(pairs.items, list):
        columns = {TEXTS: np.fromiter(pairs.items, object, len(pairs.items))}
        prints = digests(ascii(tuple(each)) for each in pairs.items)
    else:
        columns = feature_columns(pairs.items)
        prints = fingerprints(list(columns.values()))
    votes = mix(mix(prints[pairs.chosen], np.zeros(1, np.uint64)), prints[pairs.rejected])
    index = np.stack([pairs.chosen, pairs.rejected], 1)
    return Table(columns, index, np.ones(len(pairs)), pairs.users, votes, bool(pairs.is_named))


def row_owners(run: StoredRun[BayesConfig], asked: frozenset[str]) -> Iterator[UserFile]:
    """List whose rows a run holds. A hashed id can be read only if it is like one `asked` for."""
    folder, config = run.folder, run.config
    for split, key in file_keys(config).items():
        require_a_copy(folder, folder.rows(split))
        table = load_table(folder.rows(split))
        users = ids_like(table, asked) if is_hashed(table) else table.users
        records = Counter(user or UNREADABLE for user in users)
        if table.is_named or split == "train":
            yield UserFile(key, records, table.is_named or config.data.path is None)
        elif config.data.path is not None:
            yield UserFile(key, Counter(), False)
