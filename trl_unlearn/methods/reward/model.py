"""A stored reward model, and `eval` on it."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.preferences import Exchange
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.arrays import as_features
from trl_unlearn.data.exchanges import as_exchanges, make_exchange
from trl_unlearn.data.preferences import read_preferences
from trl_unlearn.data.responses import TEXTS_PER_CHUNK
from trl_unlearn.methods.base import StoredRun, with_means
from trl_unlearn.methods.reward.data import as_scored, find_pairs, vote_columns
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
from trl_unlearn.store.opening import read_model
from trl_unlearn.store.run_folder import RunFolder

if TYPE_CHECKING:
    from trl_unlearn.rewards.backbone import Backbone
    from trl_unlearn.rewards.policy import ImplicitReward
    from trl_unlearn.rewards.text_models import TextModel

logger = logging.getLogger(__name__)


def load_feature_scorer(model: State) -> Scorer | ScaledScorer:
    scaling = FeatureScaling(model["scaling"]) if "scaling" in model else None
    scorer = feature_scorer(scaling.width if scaling else model["features"], model["hidden"], 0)
    copy_into(trained_weights(scorer), model["weights"])
    return ScaledScorer(scaling, scorer) if scaling else scorer


def load_text_scorer(
    folder: RunFolder, model: State
) -> tuple["TextModel", "Scorer | ImplicitReward", "Backbone"]:
    from trl_unlearn.rewards.text_models import TextModel

    kind = TextModel.stored_in(model)
    scorer = kind.scorer(backbone := kind.load_backbone(folder.backbone.absolute()), 0)
    copy_into(trained_weights(scorer), model["weights"])
    return kind, scorer, backbone


def _in_chunks(score: Callable[[Any], Array], items: Any, size: int) -> Array:
    """Score `size` items at a time, so that memory does not grow with their number."""
    rewards = np.resize(score(items[:size]), len(items))
    for start in range(size, len(items), size):
        rewards[start : start + size] = score(items[start : start + size])
    return rewards


def _generated(prompt: Any, completion: Any) -> Exchange:
    """Join a prompt and a completion. A policy's text stays text, even if it looks like JSON."""
    if isinstance(prompt, str) and isinstance(completion, str):
        return make_exchange(prompt, completion)
    return as_exchanges([completion], [prompt])[0]


class RewardModel:
    """A trained reward model, as `trl_unlearn.load` returns it. DPO's is its implicit reward.

    It reads `width` features or, if that is None, `texts`.
    """

    def __init__(
        self,
        scorer: nn.Module,
        device: torch.device,
        width: int | None = None,
        texts: "tuple[TextModel, Backbone] | None" = None,
    ) -> None:
        self._scorer = scorer if isinstance(scorer, ScaledScorer) else scorer.to(device)
        self._device, self._width, self._texts, self._has_warned = device, width, texts, False
        if texts:
            texts[1].model.to(device)

    @classmethod
    def of_run(cls, folder: RunFolder, device: torch.device) -> "RewardModel":
        if "features" in (model := read_model(folder)):
            return cls(load_feature_scorer(model), device, model["features"])
        kind, scorer, backbone = load_text_scorer(folder, model)
        return cls(scorer, device, texts=(kind, backbone))

    @classmethod
    def of_classifier(cls, export: Path, device: torch.device) -> "RewardModel":
        """Load a text reward model from its export, which is a stock classifier."""
        from trl_unlearn.rewards.backbone import is_classifier, load_backbone
        from trl_unlearn.rewards.text_models import TextModel

        if not is_classifier(export):
            raise UserError(f"{export} is a language model: load it as its README.md shows")
        backbone = load_backbone(export.absolute())
        kind = TextModel("head", 1, False, backbone.max_length)
        return cls(kind.scorer(backbone, 0), device, texts=(kind, backbone))

    def reward_function(self) -> Callable[..., list[float]]:
        """Return a function for `reward_funcs` in TRL's trainers, which gives `score`'s rewards."""
        if self._texts is None:
            raise UserError("this model reads features, and TRL gives it texts")

        def reward_model(prompts: Any, completions: Any, **_columns: Any) -> list[float]:
            given = zip(prompts, completions, strict=True)
            rewards: list[float] = self.score([_generated(*each) for each in given]).tolist()
            return rewards

        return reward_model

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
        assert self._texts is not None
        kind, backbone = self._texts
        return kind.rewards(self._scorer, backbone, kind.tokens(backbone, exchanges)).numpy()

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
    pairs, runs = as_scored(config, pairs), []
    for seed in seeds:
        rewards = torch.from_numpy(RewardModel.of_run(seed.folder, run.device).score(pairs.items))
        runs.append({"seed": seed.config.seed} | ranking_metrics(rewards, pairs))
    return {"pairs": len(pairs), **pairs.counts, **with_means(runs)}
