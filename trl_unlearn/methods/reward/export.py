"""Exports a reward model: as a program on features, or as a stock `transformers` model."""

from pathlib import Path

import torch
from torch import Tensor, nn

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.state import State
from trl_unlearn.exporting import usage
from trl_unlearn.exporting.programs import EXAMPLE_ROWS, Port, Program
from trl_unlearn.exporting.usage import ONLY_DIFFERENCES
from trl_unlearn.exporting.writing import ExportTarget
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.methods.reward import text_cards
from trl_unlearn.methods.reward.model import load_feature_scorer, load_text_scorer
from trl_unlearn.rewards.scorers import ScaledScorer
from trl_unlearn.store.origins import ORIGIN_KEY, Origin, name_on_a_hub
from trl_unlearn.store.run_folder import RunFolder


def export_rewards(run: StoredRun[RewardConfig], model: State, target: ExportTarget) -> str:
    run.user_objects.require_named_in(run.config)
    if "tune" not in model:
        return target.write_program(reward_program(load_feature_scorer(model), model["features"]))
    target.refuse_onnx()
    if model["length_feature"]:
        # A stock classifier without the length's term would load, and give other scores.
        settings = {"method": "reward", "reward": {"backbone": "backbone"}}
        target.write_loadable(run.folder, model, settings)
        return usage.package_usage(
            "it counts tokens (`reward.length_feature`), which a stock classifier cannot",
            'reward = model.score(["A response."], ["Its prompt."])  # Only differences count.',
        )
    return write_stock_model(run.folder, model, target.origin, target.folder)


def write_stock_model(run: RunFolder, model: State, origin: Origin, out: Path) -> str:
    """Write a classifier or a language model, with its adapters merged, and return its usage."""
    from trl_unlearn.rewards.text_models import as_stock_model
    from trl_unlearn.rewards.tokenizing import added_tokens

    kind, scorer, backbone = load_text_scorer(run, model)
    backbone = as_stock_model(scorer, backbone)
    if not kind.beta:
        backbone.tokenizer.model_max_length = kind.max_length
    setattr(backbone.model.config, ORIGIN_KEY, origin.model_dump())
    backbone.save(out)
    if kind.beta:
        return text_cards.merged_usage()
    return text_cards.classifier_usage(kind.max_length, any(added_tokens(backbone.tokenizer)))


def export_adapter(run: StoredRun[RewardConfig], model: State, target: ExportTarget) -> str:
    """Write a language model's LoRA adapters alone, as `peft` loads them."""
    from trl_unlearn.rewards.policy import ImplicitReward

    if model["tune"] != "lora":
        raise UserError("every weight was tuned, so there is no adapter: leave out --format")
    _, scorer, backbone = load_text_scorer(run.folder, model)
    assert isinstance(scorer, ImplicitReward)
    scorer.save_adapter(target.folder, base := name_on_a_hub(run.config.reward.backbone))
    backbone.tokenizer.save_pretrained(target.folder)
    return text_cards.adapter_usage(base)


class Scoring(nn.Module):
    """A scorer that takes features of any dtype, and gives rewards of `dtype`."""

    def __init__(self, scorer: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.scorer, self._dtype = scorer, dtype

    def forward(self, features: Tensor) -> Tensor:
        is_scaled = isinstance(self.scorer, ScaledScorer)
        rewards: Tensor = self.scorer(features if is_scaled else features.float())
        return rewards.to(self._dtype)


def reward_program(scorer: nn.Module, width: int) -> Program:
    """Describe a reward on features. It is float32, unless that would lose a feature's digits."""
    is_wide = isinstance(scorer, ScaledScorer) and scorer.scaling.needs_float64
    dtype = torch.float64 if is_wide else torch.float32
    return Program(
        "model",
        Scoring(scorer, dtype),
        (torch.zeros(EXAMPLE_ROWS, width, dtype=dtype),),
        [Port("features", dtype, (width,), "A row for each response")],
        [Port("reward", dtype, (), ONLY_DIFFERENCES)],
        "reward = model(features)",
    )
