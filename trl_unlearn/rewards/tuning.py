"""Makes the trainable copy of a backbone, with adapters or in full, and merges it back."""

import copy
import functools
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.modules import initialising
from trl_unlearn.privacy.network_gradients import NetworkComparisons, books_are_right
from trl_unlearn.rewards.backbone import Backbone
from trl_unlearn.rewards.tokens import PADDING

# How far the books may be from plain autograd, as a share of a gradient's norm.
TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.1}


def trainable_copy(backbone: Backbone, is_full: bool) -> Any:
    """Copy the model. It shares the frozen weights, and has its own others in float32."""
    frozen = {
        id(weight): weight
        for name, weight in backbone.model.named_parameters()
        if not is_full or backbone.is_fixed(name)
    }
    model = copy.deepcopy(backbone.model, dict(frozen))
    model.config.use_cache = False
    for weight in model.parameters():
        if id(weight) not in frozen:
            weight.requires_grad_().data = weight.data.float()
    return model


def add_adapters(model: Any, rank: int, seed: int, skipped: Collection[str]) -> None:
    """Give LoRA adapters in float32 to every linear layer whose name is not `skipped`."""
    import peft
    from transformers.pytorch_utils import Conv1D

    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and name not in skipped
    }
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=rank,
        lora_dropout=0.0,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    try:
        with initialising(seed, "reward model"):
            peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        kind = model.config.model_type
        raise UserError(
            f"a {kind} model takes no LoRA on all its layers: change reward.tune"
        ) from error
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


def merge_into(backbone: Backbone, model: Any) -> Backbone:
    """Write a trained copy, with its adapters merged, into its backbone. That spoils the copy."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
    backbone.model.load_state_dict(model.state_dict())
    return backbone


def computing_in(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def checkpoint_layers(network: nn.Module) -> int:
    """Have the backward pass compute each block's activations again. Return how many there are.

    The switch in `transformers` works only in training mode, which would turn dropout on.
    """
    from transformers.modeling_layers import GradientCheckpointingLayer

    blocks = [each for each in network.modules() if isinstance(each, GradientCheckpointingLayer)]
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return len(blocks)


def is_separable(scorer: nn.Module, backbone: Backbone) -> bool:
    """Return whether several pairs may share a private pass. The scorer is then spoilt.

    It is tried on made-up tokens, with weights moved off the zeros that would hide a fault.
    """
    rng, tokenizer = np.random.default_rng(0), backbone.tokenizer
    words = rng.choice(np.setdiff1d(range(len(tokenizer)), tokenizer.all_special_ids), (4, 7))
    ids = np.where(np.arange(7) < np.array([[7], [3], [5], [6]]), words, PADDING)
    device, rows = backbone.model.device, np.arange(2)
    pairs = NetworkComparisons(
        scorer, lambda items: torch.from_numpy(ids[items]).to(device), rows, rows + 2, 2
    )
    with torch.no_grad():
        for weight in pairs.weights:
            noise = torch.from_numpy(rng.standard_normal(weight.shape, np.float32))
            weight.add_(noise.to(device), alpha=0.01)
    return books_are_right(pairs, TOLERANCES[backbone.dtype])
