"""A stored reward model, and `eval` on it."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.preferences import Exchange
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.arrays import as_features
from trl_unlearn.data.exchanges import as_exchanges
from trl_unlearn.data.preferences import read_preferences
from trl_unlearn.data.responses import TEXTS_PER_CHUNK
from trl_unlearn.methods.base import StoredRun, with_means
from trl_unlearn.methods.reward.data import find_pairs, vote_columns
from trl_unlearn.rewards.metrics import ranking_metrics
from trl_unlearn.rewards.scaling import FeatureScaling
from trl_unlearn.rewards.scorers import (
    FLOATS_PER_PASS,
    Inputs,
    ScaledScorer,
    Scorer,
    feature_scorer,
    trained_weights,
)
from trl_unlearn.rewards.tokens import TEXTS_PER_PASS, Tokens
from trl_unlearn.store.opening import read_model
from trl_unlearn.store.run_folder import RunFolder

if TYPE_CHECKING:
    from trl_unlearn.rewards.backbone import Backbone

logger = logging.getLogger(__name__)


def load_feature_scorer(model: State) -> Scorer | ScaledScorer:
    scaling = FeatureScaling(model["scaling"]) if "scaling" in model else None
    scorer = feature_scorer(scaling.width if scaling else model["features"], model["hidden"], 0)
    copy_into(trained_weights(scorer), model["weights"])
    return ScaledScorer(scaling, scorer) if scaling else scorer


def load_text_scorer(folder: RunFolder, model: State) -> tuple[Scorer, "Backbone"]:
    from trl_unlearn.rewards.backbone import load_backbone
    from trl_unlearn.rewards.text import text_scorer

    backbone = load_backbone(folder.backbone.absolute())
    scorer = text_scorer(backbone, model["tune"], model["lora_rank"], 0, model["length_feature"])
    copy_into(trained_weights(scorer), model["weights"])
    return scorer, backbone


def _in_chunks(score: Callable[[Any], Array], items: Any, size: int) -> Array:
    """Score `size` items at a time, so that memory does not grow with their number."""
    rewards = np.resize(score(items[:size]), len(items))
    for start in range(size, len(items), size):
        rewards[start : start + size] = score(items[start : start + size])
    return rewards


class RewardModel:
    """A trained reward model, as `trl_unlearn.load` returns it."""

    def __init__(self, folder: RunFolder, device: torch.device) -> None:
        model, self._device = read_model(folder), device
        self._width: int | None = model.get("features")
        scorer: Scorer | ScaledScorer
        if self._width is None:
            scorer, backbone = load_text_scorer(folder, model)
            self._tokenizer, self._max_length = backbone.tokenizer, model["max_length"]
        else:
            scorer = load_feature_scorer(model)
        self._scorer = scorer if isinstance(scorer, ScaledScorer) else scorer.to(device)
        self._has_warned = False

    def score(self, responses: Any, prompts: Any = None) -> Array:
        """Return one reward for each text, list of chat messages or row of features.

        `prompts` has one for each response, or is one for all. Only differences between
        rewards mean anything.
        """
        if self._width is None:
            exchanges = as_exchanges(responses, prompts)
            if not exchanges:
                return np.zeros(0, np.float32)
            return _in_chunks(self._score_texts, exchanges, TEXTS_PER_CHUNK)
        if prompts is not None:
            raise UserError("this model reads features, and takes no prompts")
        if isinstance(responses, torch.Tensor):
            responses = responses.detach().cpu()
        if not len(features := as_features(responses, "responses", self._width, precise=True)):
            return np.zeros(0, np.float32)
        if isinstance(self._scorer, ScaledScorer):
            self._warn_once(self._scorer.scaling, features)
        return _in_chunks(self._score_features, features, max(1, FLOATS_PER_PASS // self._width))

    def _score_texts(self, exchanges: list[Exchange]) -> Array:
        tokens = Tokens(self._tokenizer, exchanges, self._max_length)
        rewards = tokens.inputs(TEXTS_PER_PASS, self._device).through(self._scorer)
        return rewards.cpu().numpy()[tokens.places]

    def _score_features(self, features: Array) -> Array:
        if isinstance(self._scorer, ScaledScorer):
            inputs = torch.tensor(features)
        else:
            inputs = torch.tensor(features, dtype=torch.float32, device=self._device)
        return Inputs.from_features(inputs).through(self._scorer).cpu().numpy()

    def _warn_once(self, scaling: FeatureScaling, features: Array) -> None:
        """Name the outliers of the first call that has any. An agent calls at every step."""
        if not self._has_warned:
            for remark in scaling.outliers(features, np.arange(len(features))[:, None]):
                logger.warning("responses: %s", remark)
                self._has_warned = True


def evaluate_rewards(run: StoredRun[RewardConfig], data: TableSource | None) -> dict[str, Any]:
    folder, config, seeds = run.folder, run.config, run.seeds()
    if data is not None:
        pairs = read_preferences(
            data,
            texts=config.reward.backbone is not None,
            columns=vote_columns(config),
            precise=True,
        )
    elif held_out := find_pairs(config, "test", seeds[0].folder, run.user_filter):
        pairs = held_out
    else:
        lack = "had no data.test_path" if held_out is None else "has no held-out votes left"
        raise UserError(f"{folder.path} {lack}: give a file of preferences with --data")
    runs = []
    for seed in seeds:
        rewards = torch.from_numpy(RewardModel(seed.folder, run.device).score(pairs.items))
        runs.append({"seed": seed.config.seed} | ranking_metrics(rewards, pairs))
    return {"pairs": len(pairs), **pairs.counts, **with_means(runs)}
