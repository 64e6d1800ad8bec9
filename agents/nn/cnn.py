"""The usual CNNs of DQN, with a member axis: Mnih et al.'s for Atari, and MinAtar's for boards."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.nn import functional

from trl_unlearn.agents.nn.ensemble import MemberLinear, MemberMlp, padded

# Each layer's channels, kernel and stride, and the least side that they leave a pixel of.
ATARI_LAYERS, LEAST_ATARI_SIDE = ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 36
BOARD_CHANNELS, BOARD_KERNEL = 16, 3
# From a loss's gradient at an encoder's outputs to that at each of its parameters.
FilterGradients = Callable[[Tensor], Sequence[Tensor]]


def is_board(shape: Sequence[int]) -> bool:
    return min(shape[1:]) < LEAST_ATARI_SIDE


def first_weights(shape: Sequence[int]) -> list[nn.Module]:
    """Return newly initialised layers for one member's image of `(channels, height, width)`."""
    if is_board(shape):
        return [nn.Linear(shape[0] * BOARD_KERNEL**2, BOARD_CHANNELS)]
    inputs = [shape[0], *(channels for channels, _, _ in ATARI_LAYERS)]
    return [nn.Conv2d(read, *layer) for read, layer in zip(inputs, ATARI_LAYERS, strict=False)]


class BoardEncoder(nn.Module):
    """One convolution, as a linear layer on each patch, which takes all members in one product.

    Inside, the rows are the last axis, so that a patch's cell is copied for all of them at once.
    """

    cells: Tensor

    def __init__(self, shape: Sequence[int], members: Sequence[Sequence[nn.Linear]]) -> None:
        super().__init__()
        self.layer, size = MemberLinear([own for (own,) in members]), math.prod(shape)
        places = torch.arange(size, dtype=torch.float64).view(1, *shape)
        cells = functional.unfold(places, BOARD_KERNEL)[0].long()
        self._patches, self.outputs = cells.shape[1], cells.shape[1] * BOARD_CHANNELS
        self.register_buffer(
            "cells", padded(cells) + size * torch.arange(len(members))[:, None, None]
        )

    def forward(self, images: Tensor) -> Tensor:
        found = self.vjp(images)[0]
        # One row's strides would give a lone member another kernel than a batch gets, and torch
        # 2.11 would export those of several rows only.
        if is_exporting() or images.shape[1] == 1:
            return found.clone(memory_format=torch.contiguous_format)
        return found

    def vjp(self, images: Tensor) -> tuple[Tensor, FilterGradients]:
        (members, rows, _), weight = images.shape, self.layer.weight
        patches = images.mT.flatten(0, 1).contiguous().index_select(0, self.cells.flatten())
        patches = patches.view(members, self.layer.inputs, -1)
        filters = weight[:, : self.layer.inputs].mT
        active = torch.baddbmm(self.layer.bias.mT, filters, patches).relu_()

        def backward(gradient: Tensor) -> list[Tensor]:
            by_patch = gradient.mT.reshape(members, BOARD_CHANNELS, -1, rows)
            if lacking := self.cells.shape[2] - self._patches:
                by_patch = functional.pad(by_patch, (0, 0, 0, lacking))
            at_sums = torch.ops.aten.threshold_backward(by_patch.flatten(2), active, 0)
            unused = weight.shape[1] - self.layer.inputs
            return [functional.pad(patches @ at_sums.mT, (0, 0, 0, unused)), at_sums.sum(2)]

        found = active.view(members, BOARD_CHANNELS, -1, rows)[:, :, : self._patches]
        return found.flatten(1, 2).mT, backward

    def member_weights(self, member: int) -> dict[str, Tensor]:
        return self.layer.member_weights(member)


class AtariEncoder(nn.Module):
    """Three convolutions. A GPU takes the members as groups, and a CPU is faster one by one."""

    def __init__(self, shape: Sequence[int], members: Sequence[Sequence[nn.Conv2d]]) -> None:
        super().__init__()
        self._shape, sides = shape, shape[1:]
        self._names = [(at, name) for at in range(len(ATARI_LAYERS)) for name in ("weight", "bias")]
        self.stacked = nn.ParameterList(
            torch.stack([own[at].get_parameter(name).detach() for own in members])
            for at, name in self._names
        )
        for _, kernel, stride in ATARI_LAYERS:
            sides = [(side - kernel) // stride + 1 for side in sides]
        self.outputs = ATARI_LAYERS[-1][0] * math.prod(sides)

    def forward(self, images: Tensor) -> Tensor:
        images = images.unflatten(-1, self._shape)
        if images.is_cpu:
            weights = zip(*(each.unbind() for each in self.stacked), strict=True)
            return torch.stack([*map(_convolved, images, weights)]).flatten(2)
        return self.as_groups(images)

    def vjp(self, images: Tensor) -> tuple[Tensor, FilterGradients]:
        with torch.inference_mode(False), torch.enable_grad():
            found = self.forward(images.clone())

        @torch.inference_mode(False)
        def backward(gradient: Tensor) -> Sequence[Tensor]:
            return torch.autograd.grad(found, [*self.stacked], gradient.clone())

        return found.detach(), backward

    def as_groups(self, images: Tensor) -> Tensor:
        weights = [each.flatten(0, 1) for each in self.stacked]
        found = _convolved(images.transpose(0, 1).flatten(1, 2), weights, len(images))
        return torch.stack(found.chunk(len(images), -1)).flatten(2)

    def member_weights(self, member: int) -> dict[str, Tensor]:
        named = zip(self._names, self.stacked, strict=True)
        return {f"{at}.{name}": each.detach()[member] for (at, name), each in named}


def _convolved(images: Tensor, weights: Sequence[Tensor], groups: int = 1) -> Tensor:
    """Take channels first and return them last. In between they lie last, which is faster."""
    hidden = images.contiguous(memory_format=torch.channels_last)
    for weight, bias, (_, _, stride) in zip(weights[::2], weights[1::2], ATARI_LAYERS, strict=True):
        hidden = functional.conv2d(hidden, weight, bias, stride, groups=groups).relu_()
    return hidden.permute(0, 2, 3, 1)


Encoder = BoardEncoder | AtariEncoder


class MemberCnn(nn.Module):
    """A perceptron on each image's encoding and the other features, which have no encoder."""

    def __init__(
        self, sizes: Sequence[int], encoders: Sequence[Encoder | None], head: MemberMlp
    ) -> None:
        super().__init__()
        places = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)]))
        self._parts = list(zip(encoders, places, strict=True))
        self.encoders, self.head = nn.ModuleList(filter(None, encoders)), head

    def parts(self, features: Tensor) -> list[tuple[Encoder | None, Tensor]]:
        """Return each encoder, or None, with its features. Any padding is left out."""
        return [(encoder, features[..., place]) for encoder, place in self._parts]

    def encode(self, features: Tensor) -> Tensor:
        found = [own.forward(part) if own else part for own, part in self.parts(features)]
        return torch.cat(found, -1) if len(found) > 1 else found[0]

    def forward(self, features: Tensor) -> Tensor:
        return self.head.forward(self.encode(features))

    def with_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and what the perceptron read."""
        return self.head.forward(encoded := self.encode(features)), encoded

    def member_weights(self, member: int) -> dict[str, Tensor]:
        stages = {f"encoders.{at}": each for at, (each, _) in enumerate(self._parts) if each}
        return {
            f"{stage}.{name}": view
            for stage, network in (*stages.items(), ("head", self.head))
            for name, view in network.member_weights(member).items()
        }
