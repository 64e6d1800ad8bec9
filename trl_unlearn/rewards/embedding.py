"""Texts as the features of a frozen backbone."""

from collections.abc import Sequence
from pathlib import Path

import torch

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.preferences import Exchange
from trl_unlearn.rewards.backbone import load_backbone
from trl_unlearn.rewards.text import text_scorer
from trl_unlearn.rewards.tokens import TEXTS_PER_PASS, Tokens


class Embedder:
    """Maps each exchange to the features that the backbone's head would read."""

    def __init__(self, source: str | Path, max_length: int, device: torch.device) -> None:
        self.backbone, self._device = load_backbone(source), device
        self._max_length = min(max_length, self.backbone.max_length)
        self._body = text_scorer(self.backbone, "head", 1, 0).body.to(device)

    def __call__(self, exchanges: Sequence[Exchange]) -> Array:
        tokens = Tokens(self.backbone.tokenizer, exchanges, self._max_length)
        features = tokens.inputs(TEXTS_PER_PASS, self._device).through(self._body)
        return features.cpu().numpy()[tokens.places]
