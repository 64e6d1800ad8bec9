"""Networks that read an observation's features, after any action."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trl_unlearn.agents.nn.ensemble import MemberCopies, MemberNetwork
from trl_unlearn.agents.nn.networks import (
    ImageNetwork,
    NetworkFactory,
    for_each_seed,
    input_shape,
    perceptrons,
    users_module,
)
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.errors import UserError

# The outputs that are asked of a user's encoder if there are no hidden layers to go by.
ENCODED = 64


class Encoded(nn.Module):
    """A user's encoder of the features, and a perceptron on any `actions` and its outputs."""

    def __init__(
        self,
        factory: NetworkFactory,
        shape: tuple[int, ...],
        actions: int,
        hidden: Sequence[int],
        outputs: int,
        layer_norm: bool,
    ) -> None:
        super().__init__()
        self._shape, self._actions = shape, actions
        self.encoder, produced = users_module(factory, shape, hidden[0] if hidden else ENCODED)
        if len(produced) != 2 or produced[0] != 2:
            raise UserError(f"the network turns 2 observations into {produced}, not (2, features)")
        if any(weight.dtype != torch.float32 for weight in self.encoder.parameters()):
            raise UserError("the network needs all its parameters in float32")
        self.head = ImageNetwork([(actions + produced[1],)], hidden, outputs, layer_norm)

    def forward(self, inputs: Tensor) -> Tensor:
        # Detached, so that the gradient at the action does not pass through the encoder.
        features = inputs[:, self._actions :].detach().unflatten(1, self._shape)
        outputs: Tensor = self.head(
            torch.cat([inputs[:, : self._actions], self.encoder(features)], 1)
        )
        return outputs


@dataclass(frozen=True)
class Architecture:
    """A perceptron of `hidden` layers, behind the user's encoder or a CNN for any images."""

    observations: ObservationCodec
    hidden: Sequence[int]
    factory: NetworkFactory | None = None

    def build(
        self, seeds: Sequence[int], purpose: str, actions: int, outputs: int, layer_norm: bool
    ) -> MemberNetwork:
        """Build a member for each seed. Its first `actions` inputs come before the features."""
        codec, layers = self.observations, (self.hidden, outputs, layer_norm)
        shapes, width = [leaf.feature_shape for leaf in codec.leaves], actions + codec.feature_count
        build: Callable[[], nn.Module]
        if self.factory is not None:
            build = functools.partial(Encoded, self.factory, input_shape(codec), actions, *layers)
        elif any(len(shape) == 3 for shape in shapes):
            build = functools.partial(ImageNetwork, [(actions,), *shapes], *layers)
        else:
            widths = [width, *self.hidden, outputs]
            return perceptrons(widths, seeds, purpose, layer_norm=layer_norm)
        return MemberCopies(for_each_seed(seeds, purpose, build), (width,))
