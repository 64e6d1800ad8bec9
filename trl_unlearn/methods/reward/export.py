"""Exports a reward model: as a program on features, or as a stock text classifier."""

from pathlib import Path

import torch
from torch import Tensor, nn

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.state import State
from trl_unlearn.exporting import usage
from trl_unlearn.exporting.programs import EXAMPLE_ROWS, Port, Program
from trl_unlearn.exporting.usage import ONLY_DIFFERENCES
from trl_unlearn.exporting.writing import ExportTarget
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.methods.reward.model import load_feature_scorer, load_text_scorer
from trl_unlearn.rewards.scorers import ScaledScorer
from trl_unlearn.store.origins import ORIGIN_KEY, Origin
from trl_unlearn.store.run_folder import RunFolder

CLASSIFIER = """\
It gives one reward for each text. Only differences between rewards mean anything.

```python
from transformers import AutoModelForSequenceClassification, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForSequenceClassification.from_pretrained(".")
texts = ["A prompt. Its response."]
reward = model(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).logits[:, 0]
```

Join a prompt and its response with a space, and put messages through the tokenizer's chat template.
Pad on the right."""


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
    write_classifier(run.folder, model, target.origin, target.folder)
    return CLASSIFIER


def write_classifier(run: RunFolder, model: State, origin: Origin, out: Path) -> None:
    """Write a text reward model as a stock one-label classifier, with its adapters merged."""
    from trl_unlearn.rewards.text import merged

    backbone = merged(*load_text_scorer(run, model))
    backbone.tokenizer.model_max_length = model["max_length"]
    setattr(backbone.classifier.config, ORIGIN_KEY, origin.model_dump())
    backbone.save(out)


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
