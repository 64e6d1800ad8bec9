"""A stored Bayesian model, and `predict` and `eval` on it."""

import logging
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
from trl_unlearn.data.features import ColumnLayout, features_from, read_features
from trl_unlearn.data.responses import read_responses
from trl_unlearn.data.stored import load_table
from trl_unlearn.data.tables import column_name
from trl_unlearn.methods.base import EvalOptions, StoredRun, with_means
from trl_unlearn.methods.bayes.data import RowReader, feature_columns, filtered, labelled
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
        self._layout = ColumnLayout(None, kinds=frame.encoder.kinds, categories=literal)
        self._is_precise, self._has_warned = config.data.scaling == "robust", False
        self.columns = list(frame.encoder.columns)
        self.classes = frame.encoder.classes

    def predict(self, features: Any, *, return_std: bool = False) -> Any:
        """Return P(class 1), each class's probability if there are more, or the predictive mean.

        `features` are raw: `[n, d]`, or a data frame, a mapping or records that name the columns.
        `return_std` adds the spread: of a probability over the posterior, or of a new target.
        """
        if self._model.frame.has_votes:
            return self.score(features, return_std=return_std)
        mean, std = self._predict(features_from(features, self._layout))
        return (mean, std) if return_std else mean

    def _predict(self, table: Table) -> tuple[Array, Array]:
        mean, std = (each.numpy() for each in self._model.predict(table, warn=True))
        return (mean[:, 1], std[:, 1]) if len(self.classes) == 2 else (mean, std)

    def score(self, responses: Any, prompts: Any = None, *, return_std: bool = False) -> Any:
        """Return the mean reward of each text or row of features, as `RewardModel.score` does."""
        if not self._model.frame.has_votes:
            raise UserError("this model was not fitted to votes: use `predict`")
        if self._embed is not None:
            exchanges = as_exchanges(responses, prompts)
            features = self._embed(exchanges) if exchanges else np.zeros((0, len(self.columns)))
        elif prompts is not None:
            raise UserError("this model reads features, and takes no prompts")
        else:
            given = responses.detach().cpu() if isinstance(responses, torch.Tensor) else responses
            features = as_features(given, "responses", len(self.columns), precise=self._is_precise)
        table = plain_table(feature_columns(features), np.zeros(len(features)))
        if not self._has_warned:  # An agent calls this at every step.
            for remark in self._model.frame.encoder.outliers(table):
                logger.warning("%s", remark)
                self._has_warned = True
        mean, std = (each.numpy() for each in self._model.predict(table, latent=True))
        return (mean, std) if return_std else mean

    def _predict_file(self, path: TableSource) -> dict[str, list[Any]]:
        columns: dict[str, Any] = {}
        if self._model.frame.has_votes:
            sides = read_responses(path, texts=self._embed is not None)
            for side, responses in sides.items():
                name = f"{side}_reward" if len(sides) > 1 else "reward"
                columns[name], columns[f"{name}_std"] = self.score(responses, return_std=True)
            return {name: each.tolist() for name, each in columns.items()}
        mean, std = self._predict(read_features(path, self._layout))
        if mean.ndim == 1:
            columns = {"mean": mean, "std": std}
        else:
            for name, values in (("mean", mean), ("std", std)):
                columns |= {f"{name}_{each}": values[:, at] for at, each in enumerate(self.classes)}
        if self.classes:
            likeliest = (mean > 0.5).astype(int) if mean.ndim == 1 else mean.argmax(1)
            columns["class"] = np.array(self.classes, object)[likeliest]
        return {name: each.tolist() for name, each in columns.items()}


def evaluate_bayes(run: StoredRun[BayesConfig], options: EvalOptions) -> dict[str, Any]:
    folder, config, seeds = run.folder, run.config, run.seeds()
    first = seeds[0].folder
    source, kinds = RowReader(config, run.device, first), model_kinds(first)
    if options.data is not None:
        table = source.read(options.data, kinds)
    elif config.unlearning.keep_rows and first.rows("test").exists():
        table = load_table(first.rows("test"))
    elif (everyone := source.split("test", kinds)) is not None:
        table = filtered(everyone, run.user_filter, is_test=True)
    else:
        raise UserError(f"{folder.path} had no data.test_path: give a file of rows with --data")
    if not len(scored := source.ready(labelled(table))):
        raise UserError("there is no row with a target to score")
    runs = [{"seed": each.config.seed} | _read(each).scores(scored, warn=True) for each in seeds]
    return {"rows": len(scored), "without_target": len(table) - len(scored), **with_means(runs)}
