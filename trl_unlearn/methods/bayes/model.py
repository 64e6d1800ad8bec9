"""A stored Bayesian model, and `predict` and `eval` on it."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trl_unlearn.bayes.models import Model
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.table import Table, plain_table
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.arrays import as_features
from trl_unlearn.data.exchanges import as_exchanges
from trl_unlearn.data.features import ColumnLayout, feature_chunks, features_from
from trl_unlearn.data.learning_codes import require_known_labels
from trl_unlearn.data.responses import TEXTS_PER_CHUNK, response_chunks
from trl_unlearn.data.stored import load_table
from trl_unlearn.data.tables import column_name
from trl_unlearn.methods.base import EvalOptions, StoredRun, with_means
from trl_unlearn.methods.bayes.data import (
    RowReader,
    feature_columns,
    filtered,
    labelled,
    vote_columns,
)
from trl_unlearn.methods.bayes.request import model_kinds
from trl_unlearn.methods.bayes.specs import network_maker

logger = logging.getLogger(__name__)


def _read(run: StoredRun[BayesConfig]) -> Model:
    make_network = network_maker(run.config, run.user_objects, run.device)
    return Model.from_state(run.model(), make_network, run.device)


class BayesModel:
    """A fitted Bayesian model, as `trl_unlearn.load` returns it.

    `columns` names its features in order, and `classes` its classes, if it has any.
    """

    def __init__(self, run: StoredRun[BayesConfig]) -> None:
        self._model, folder, config = _read(run), run.folder, run.config
        frame = self._model.frame
        self._embed = (
            RowReader(config, frame.device, folder).embedder if config.reward.backbone else None
        )
        literal = list(map(column_name, config.data.categories))
        self._layout = ColumnLayout(
            None, kinds=frame.encoder.kinds, categories=literal, styles=frame.encoder.styles
        )
        self._format, self._votes = config.data.table("features").format, vote_columns(config)
        self._is_precise, self._told = config.data.scaling == "robust", set[str]()
        self.columns = list(frame.encoder.columns)
        self.classes = frame.encoder.classes

    def predict(self, features: Any, *, return_std: bool = False) -> Any:
        """Return P(class 1), each class's probability if there are more, or the predictive mean.

        `features` are raw: `[n, d]`, or a data frame, a mapping or records that name the columns.
        `return_std` adds the spread: of a probability over the posterior, or of a new target.
        """
        if self._model.frame.has_votes:
            return self.score(features, return_std=return_std)
        mean, std = self._predict(
            _Remarks(self._model).on(features_from(features, self._layout, self._format))
        )
        return (mean, std) if return_std else mean

    def _predict(self, table: Table) -> tuple[Array, Array]:
        mean, std = (each.numpy() for each in self._model.predict(table))
        return (mean[:, 1], std[:, 1]) if len(self.classes) == 2 else (mean, std)

    def score(self, responses: Any, prompts: Any = None, *, return_std: bool = False) -> Any:
        """Return the mean reward of each text or row of features, as `RewardModel.score` does."""
        if not self._model.frame.has_votes:
            raise UserError("this model was not fitted to votes: use `predict`")
        items: Any
        if self._embed is not None:
            items, size = as_exchanges(responses, prompts), TEXTS_PER_CHUNK
        elif prompts is not None:
            raise UserError("this model reads features, and takes no prompts")
        else:
            given = responses.detach().cpu() if isinstance(responses, torch.Tensor) else responses
            items = as_features(given, "responses", len(self.columns), precise=self._is_precise)
            size = self._model.rows_per_chunk
        mean, std = np.empty((2, len(items)))
        remarks = _Remarks(self._model, self._told)  # An agent calls this at every step.
        for rows in (slice(start, start + size) for start in range(0, len(items), size)):
            features = items[rows] if self._embed is None else self._embed(items[rows])
            table = remarks.on(plain_table(feature_columns(features), np.zeros(len(features))))
            mean[rows], std[rows] = self._model.predict(table, latent=True)
        return (mean, std) if return_std else mean

    def _predict_file(self, path: TableSource) -> Iterator[dict[str, list[Any]]]:
        """Yield the columns that `predict` prints, for one chunk of the file's rows at a time."""
        chunks: Iterator[dict[str, Array]]
        if self._model.frame.has_votes:
            chunks = map(
                self._reward_columns,
                response_chunks(path, texts=self._embed is not None, columns=self._votes),
            )
        else:
            tables, remarks = feature_chunks(path, self._layout), _Remarks(self._model)
            chunks = (self._table_columns(remarks.on(table)) for table in tables)
        for columns in chunks:
            yield {name: each.tolist() for name, each in columns.items()}

    def _reward_columns(self, sides: Mapping[str, Any]) -> dict[str, Array]:
        columns = {}
        for side, responses in sides.items():
            name = f"{side}_reward" if len(sides) > 1 else "reward"
            columns[name], columns[f"{name}_std"] = self.score(responses, return_std=True)
        return columns

    def _table_columns(self, table: Table) -> dict[str, Array]:
        (mean, std), columns = self._predict(table), {}
        if mean.ndim == 1:
            columns = {"mean": mean, "std": std}
        else:
            for name, values in (("mean", mean), ("std", std)):
                columns |= {f"{name}_{each}": values[:, at] for at, each in enumerate(self.classes)}
        if self.classes:
            likeliest = (mean > 0.5).astype(int) if mean.ndim == 1 else mean.argmax(1)
            columns["class"] = np.array(self.classes, object)[likeliest]
        return columns


class _Remarks:
    """Warns of the outliers and novelties in a table's chunks, once for each column."""

    def __init__(self, model: Model, told: set[str] | None = None) -> None:
        self._encoder, self._rows = model.frame.encoder, 0
        self._told = set() if told is None else told

    def on(self, table: Table, has_targets: bool = False) -> Table:
        """Warn of the next chunk, and return it."""
        encoder, first = self._encoder, self._rows
        remarks = [*encoder.outliers(table, first_row=first), *encoder.novelties(table)]
        if has_targets:
            remarks += encoder.outliers(table, in_target=True, first_row=first)
        for remark in remarks:
            if (
                subject := remark.rpartition(": ")[0] or remark.partition(", such as")[0]
            ) not in self._told:
                self._told.add(subject)
                logger.warning("%s", remark)
        self._rows += len(table)
        return table


def _held_out(run: StoredRun[BayesConfig], source: RowReader, file: Any) -> Iterable[Table]:
    """Return the rows that `eval` scores, in chunks: a file's, or else the run's held-out ones."""
    first = run.seeds()[0].folder
    if file is not None:
        return source.chunks(file, model_kinds(first))
    if run.config.unlearning.keep_rows and first.rows("test").exists():
        return [load_table(first.rows("test"))]
    if (everyone := source.split("test", model_kinds(first))) is not None:
        return [filtered(everyone, run.user_filter, is_test=True)]
    raise UserError(f"{run.folder.path} had no data.test_path: give a file of rows with --data")


def _pooled(scores: list[dict[str, float]], sizes: list[int]) -> dict[str, float]:
    """Combine the scores of chunks, each of which is a mean over so many rows or its root."""
    powers = {name: 2 if name == "rmse" else 1 for name in scores[0]}
    weights = np.divide(sizes, sum(sizes)) if any(sizes) else None
    return {
        name: float(np.average([each[name] ** power for each in scores], weights=weights))
        ** (1 / power)
        for name, power in powers.items()
    }


def evaluate_bayes(run: StoredRun[BayesConfig], options: EvalOptions) -> dict[str, Any]:
    config, seeds = run.config, run.seeds()
    source, models = RowReader(config, run.device, seeds[0].folder), list(map(_read, seeds))
    encoder, remarks = models[0].frame.encoder, _Remarks(models[0])
    # A class may have left with its people, and the run's own held-out rows are still scored.
    is_excused = options.data is None and (
        config.exclude_users or run.folder.read_forgotten().hashes
    )
    scores, sizes, rows, scored = [], [], 0, 0
    for table in _held_out(run, source, options.data):
        rows, table = rows + len(table), labelled(table)
        if encoder.classes and not is_excused:
            name = options.data or config.data.test_path
            require_known_labels(name, table.target, encoder.target["names"])
        elif encoder.classes and (unknown := int((encoder.targets(table) < 0).sum())):
            logger.warning("rows of a class that the model no longer has are misses: %d", unknown)
        for chunk in table.chunks(models[0].rows_per_chunk) if len(table) else ():
            ready = remarks.on(source.ready(chunk), has_targets=True)
            scores.append([model.scores(ready) for model in models])
            sizes.append([len(model.frame.encoder.usable(ready)) for model in models])
        scored += len(table)
    if not scored:
        raise UserError("there is no row with a target to score")
    runs = [
        {"seed": seed.config.seed}
        | _pooled([each[at] for each in scores], [each[at] for each in sizes])
        for at, seed in enumerate(seeds)
    ]
    return {"rows": scored, "without_target": rows - scored, **with_means(runs)}
