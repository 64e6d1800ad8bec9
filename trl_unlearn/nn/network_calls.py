"""Runs a user's network on a batch of observations, whatever their dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_unlearn.core.errors import UserError

_FLOAT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def cast_for(network: nn.Module, observation: Any) -> Any:
    """Cast observations to the dtype of the network's weights.

    Integers stay as they are for an embedding or a table, which they index. So do bytes, whose
    scale only the network knows.
    """
    if isinstance(observation, TensorDictBase):
        return observation.apply(lambda part: cast_for(network, part))
    if not isinstance(observation, Tensor):
        return observation
    if not observation.is_floating_point():
        layers = list(network.modules())
        embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)
        needs_floats = any(isinstance(layer, _FLOAT_LAYERS) for layer in layers)
        if embeds or not needs_floats or observation.dtype == torch.uint8:
            return observation
    return observation.to(next(network.parameters(), observation).dtype)


def outputs_of(network: nn.Module, observation: Any) -> Tensor:
    """Run a network on `n` observations, and check that it gives `[n, outputs]`."""
    outputs = network(cast_for(network, observation))
    if not isinstance(outputs, Tensor) or outputs.ndim != 2 or len(outputs) != len(observation):
        found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise UserError(
            f"the network must turn {len(observation)} observations into a tensor of shape "
            f"({len(observation)}, actions), not {found}"
        )
    return outputs


def stop_training(network: nn.Module) -> nn.Module:
    """Turn dropout and batch statistics off. `eval()` might also merge an adapter's weights."""
    for layer in network.modules():
        layer.training = False
    return network


@contextmanager
def training_paused(network: nn.Module) -> Iterator[None]:
    """Apply `stop_training`, and then give each layer its own mode back."""
    modes = {layer: layer.training for layer in network.modules()}
    try:
        stop_training(network)
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


@torch.no_grad()
def frozen_outputs_of(network: nn.Module, observation: Any) -> Tensor:
    """Return `outputs_of` with no gradient, no dropout, and no change to batch statistics."""
    with training_paused(network):
        return outputs_of(network, observation)


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """Let a gradient pass through the network to its inputs, without reaching its weights."""
    learning = [each for each in network.parameters() if each.requires_grad]
    try:
        for each in learning:
            each.requires_grad_(False)
        yield
    finally:
        for each in learning:
            each.requires_grad_(True)


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Move a target network's weights `tau` of the way to the online ones, and copy its buffers."""
    if not 0 < tau <= 1:
        raise UserError(f"tau must be above 0 and at most 1, not {tau}")
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.copy_(new if tau == 1 else old.lerp(new, tau))
    for held, buffer in zip(target.buffers(), online.buffers(), strict=True):
        held.copy_(buffer)


class LossWithTarget(nn.Module):
    """A loss whose target network stays in evaluation mode, and out of its `parameters()`."""

    def _target(self) -> nn.Module:
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        stop_training(self._target())
        return self

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        copies = set(self._target().parameters())
        return (each for each in super().named_parameters(*args, **kwargs) if each[1] not in copies)
