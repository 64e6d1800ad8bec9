"""Turns a backbone into a scorer of token ids, and a trained scorer into a stock classifier."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trl_unlearn.rewards.backbone import Backbone
from trl_unlearn.rewards.scorers import Scorer
from trl_unlearn.rewards.tokens import PADDING
from trl_unlearn.rewards.tuning import add_adapters, computing_in, merge_into, trainable_copy

# Weight decay and noise would otherwise treat the length as just one feature among hundreds.
LENGTH_SCALE = 3.0


class TextBody(nn.Module):
    """A classifier without its head, which so gives the features that the head would read."""

    def __init__(self, classifier: Any, with_length: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.classifier, self._with_length, self._dtype = classifier, with_length, dtype

    def forward(self, ids: Tensor) -> Tensor:
        is_token = ids != PADDING
        with computing_in(self._dtype, ids.device):
            features: Tensor = self.classifier(
                input_ids=ids.where(is_token, self.classifier.config.pad_token_id),
                attention_mask=is_token.long(),
            ).logits.float()
        if not self._with_length:
            return features
        return torch.cat([features, LENGTH_SCALE * is_token.sum(1, keepdim=True).log()], 1)


def text_scorer(
    backbone: Backbone, tune: str, lora_rank: int, seed: int, with_length: bool = False
) -> Scorer:
    """Return a scorer with its own trained weights, which shares the backbone's frozen ones."""
    classifier = trainable_copy(backbone, tune == "full")
    head = copy.deepcopy(classifier.get_submodule(backbone.head_name)).float()
    classifier.set_submodule(backbone.head_name, nn.Identity())
    if with_length:
        head.weight = nn.Parameter(functional.pad(head.weight, (0, 1)))
        head.in_features += 1
    head.requires_grad_(False).weight.requires_grad_()
    if tune == "lora":
        fixed = {name for name, _ in classifier.named_modules() if backbone.is_fixed(name)}
        add_adapters(classifier, lora_rank, seed, fixed)
    return Scorer(TextBody(classifier, with_length, backbone.dtype), head).eval()


def merged(scorer: Scorer, backbone: Backbone) -> Backbone:
    """Return the stock classifier with the same scores. Neither argument can be used afterwards."""
    assert isinstance(scorer.body, TextBody)
    scorer.body.classifier.set_submodule(backbone.head_name, scorer.head)
    return merge_into(backbone, scorer.body.classifier)
