"""Prepares torch modules: seeded initialisation, and evaluation mode that can be trained."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from trl_unlearn.core.seeding import derive_seed

SomeModule = TypeVar("SomeModule", bound=nn.Module)


@contextmanager
def initialising(seed: int, purpose: str) -> Iterator[None]:
    """Seed torch's global generator, which modules initialise from, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, purpose))
        yield


def trainable_in_eval_mode(module: SomeModule) -> SomeModule:
    """Put a module in evaluation mode, with its recurrent layers kept off cuDNN.

    cuDNN has no backward pass for them in that mode, and would move their weights.
    """
    for layer in module.eval().modules():
        if isinstance(layer, nn.RNNBase):
            layer.register_forward_pre_hook(_leave_cudnn)
            layer.register_forward_hook(_return_to_cudnn, always_call=True)
    return module


def _leave_cudnn(layer: Any, _given: Any) -> None:
    if torch.backends.cudnn.is_acceptable(layer.weight_ih_l0):
        torch.backends.cudnn.enabled, layer.has_left_cudnn = False, True


def _return_to_cudnn(layer: Any, *_: Any) -> None:
    if vars(layer).pop("has_left_cudnn", False):
        torch.backends.cudnn.enabled = True
