"""Turns a backbone into a scorer of token ids, and a trained scorer into a stock classifier."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.modules import initialising
from trl_unlearn.ops.preferences import preference_loss
from trl_unlearn.privacy.pair_gradients import NetworkComparisons, looped_gradients
from trl_unlearn.rewards.backbone import Backbone
from trl_unlearn.rewards.scorers import Scorer
from trl_unlearn.rewards.tokens import PADDING

# Weight decay and noise would otherwise treat the length as just one feature among hundreds.
LENGTH_SCALE = 3.0


class TextBody(nn.Module):
    """A classifier without its head, which so gives the features that the head would read."""

    def __init__(self, classifier: Any, with_length: bool) -> None:
        super().__init__()
        self.classifier, self._with_length, self._rows = classifier, with_length, 1
        for layer in classifier.modules():
            if isinstance(layer, nn.Embedding) and layer.weight.requires_grad:
                layer.register_forward_pre_hook(self._one_row_each)

    def _one_row_each(self, _layer: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Repeat a row of positions that the batch shares, which would mix pairs' gradients."""
        return (given[0].expand(self._rows, -1), *given[1:])

    def forward(self, ids: Tensor) -> Tensor:
        self._rows, is_token = len(ids), ids != PADDING
        features: Tensor = self.classifier(
            input_ids=ids.where(is_token, self.classifier.config.pad_token_id),
            attention_mask=is_token.long(),
        ).logits
        if not self._with_length:
            return features
        return torch.cat([features, LENGTH_SCALE * is_token.sum(1, keepdim=True).log()], 1)


def text_scorer(
    backbone: Backbone, tune: str, lora_rank: int, seed: int, with_length: bool = False
) -> Scorer:
    """Return a scorer with its own trained weights, which shares the backbone's frozen ones."""
    frozen = {
        id(weight): weight
        for name, weight in backbone.classifier.named_parameters()
        if tune != "full" or backbone.is_fixed(name)
    }
    classifier = copy.deepcopy(backbone.classifier, dict(frozen))
    head = copy.deepcopy(classifier.get_submodule(backbone.head_name))
    classifier.set_submodule(backbone.head_name, nn.Identity())
    if with_length:
        head.weight = nn.Parameter(functional.pad(head.weight, (0, 1)))
        head.in_features += 1
    head.requires_grad_(False).weight.requires_grad_()
    for weight in classifier.parameters():
        weight.requires_grad_(id(weight) not in frozen)
    if tune == "lora":
        with initialising(seed, "reward model"):
            _add_adapters(classifier, backbone, lora_rank)
    return Scorer(TextBody(classifier, with_length), head).eval()


def _add_adapters(classifier: Any, backbone: Backbone, rank: int) -> None:
    import peft
    from transformers.pytorch_utils import Conv1D

    layers = {
        name: layer
        for name, layer in classifier.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and not backbone.is_fixed(name)
    }
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=rank,
        lora_dropout=0.0,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    peft.inject_adapter_in_model(config, classifier)


def merged(scorer: Scorer, backbone: Backbone) -> Backbone:
    """Return the stock classifier with the same scores. Neither argument can be used afterwards."""
    from peft.tuners.lora import LoraLayer

    assert isinstance(scorer.body, TextBody)
    classifier = scorer.body.classifier
    for name, layer in list(classifier.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            classifier.set_submodule(name, layer.get_base_layer())
    classifier.set_submodule(backbone.head_name, scorer.head)
    backbone.classifier.load_state_dict(classifier.state_dict())
    return backbone


def require_separable(scorer: Scorer, backbone: Backbone) -> None:
    """Refuse a model in which Opacus would mix two pairs, since no guarantee would hold.

    It is tried on made-up tokens, with weights moved off the zeros that would hide a fault.
    """
    rng, tokenizer = np.random.default_rng(0), backbone.tokenizer
    words = rng.choice(np.setdiff1d(range(len(tokenizer)), tokenizer.all_special_ids), (4, 7))
    ids = np.where(np.arange(7) < np.array([[7], [3], [5], [6]]), words, PADDING)
    device, rows = scorer.head.weight.device, np.arange(2)
    pairs = NetworkComparisons(
        scorer, lambda items: torch.from_numpy(ids[items]).to(device), rows, rows + 2, 2
    )
    with torch.no_grad():
        for weight in pairs.weights:
            noise = torch.from_numpy(rng.standard_normal(weight.shape, np.float32))
            weight.add_(noise.to(device), alpha=0.01)

    slow = looped_gradients(pairs, rows, preference_loss)
    try:
        error = (pairs.pair_gradients(rows, preference_loss) - slow).norm().cpu()
    except Exception as failure:
        cause = f"{type(failure).__name__}: {failure}"
    else:
        if error <= 1e-2 * slow.norm().cpu():
            return
        cause = "they differ from a plain loop's"
    raise UserError(
        f"Opacus cannot give each pair's gradient in this {backbone.classifier.config.model_type} "
        f"model ({cause}); train less of it with reward.tune"
    )
