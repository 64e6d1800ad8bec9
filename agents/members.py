"""Networks with a member axis: `[members, rows, features]` in, `[members, rows, outputs]` out.

Every parameter has the member as its first axis, and no member's output depends on another's.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

# The CPU's matrix kernels round differently at different memory alignments. With widths that are
# whole cache lines, a member computes the same bits among others as it does alone.
CACHE_LINE_FLOATS = 16


def aligned(width: int) -> int:
    return width + -width % CACHE_LINE_FLOATS


class MemberMlp(nn.Module):
    """ReLU perceptrons in one batched pass, started from each member's `nn.Linear` layers.

    The padding starts at zero and gets no gradient, so it stays there.
    """

    def __init__(self, members: Sequence[Sequence[nn.Linear]]) -> None:
        super().__init__()
        self._widths = [members[0][0].in_features] + [layer.out_features for layer in members[0]]
        sizes = list(itertools.pairwise(map(aligned, self._widths)))
        weights = [nn.Parameter(torch.zeros(len(members), *size)) for size in sizes]
        biases = [nn.Parameter(torch.zeros(len(members), 1, outputs)) for _, outputs in sizes]
        self.weights, self.biases = nn.ParameterList(weights), nn.ParameterList(biases)
        # Indexing a ParameterList costs as much as a small layer does.
        self._layers = list(zip(weights, biases, strict=True))
        for member, layers in enumerate(members):
            views = self.member_weights(member)
            for name, value in nn.ModuleList(layers).state_dict().items():
                views[name].copy_(value)

    def forward(self, features: Tensor) -> Tensor:
        inputs, outputs = self._widths[0], self._widths[-1]
        hidden = functional.pad(features, (0, aligned(inputs) - inputs))
        for weight, bias in self._layers[:-1]:
            hidden = torch.baddbmm(bias, hidden, weight).relu_()
        weight, bias = self._layers[-1]
        return torch.baddbmm(bias, hidden, weight)[..., :outputs]

    def member_weights(self, member: int) -> dict[str, Tensor]:
        """Live views without the padding, laid out as `nn.Linear` has them."""
        views = {}
        for depth, (weight, bias) in enumerate(self._layers):
            inputs, outputs = self._widths[depth : depth + 2]
            views[f"{depth}.weight"] = weight.detach()[member, :inputs, :outputs].T
            views[f"{depth}.bias"] = bias.detach()[member, 0, :outputs]
        return views


class MemberCopies(nn.Module):
    """Any module, with its weights stacked, run for one member after another.

    It runs in evaluation mode: dropout would draw on a generator that the members share.
    """

    def __init__(self, members: Sequence[nn.Module], input_shape: tuple[int, ...]) -> None:
        super().__init__()
        self._input_shape = input_shape
        # In a tuple, so that its own weights, which are never used, stay out of `parameters()`.
        self._template = (members[0].eval(),)
        tensors = [
            dict(module.named_parameters()) | dict(module.named_buffers()) for module in members
        ]
        self._names = list(tensors[0])
        self.stacked = nn.ParameterList(
            nn.Parameter(torch.stack([own[name].detach() for own in tensors]), first.requires_grad)
            for name, first in tensors[0].items()
        )

    def forward(self, features: Tensor) -> Tensor:
        weights = zip(*(stacked.unbind() for stacked in self.stacked), strict=True)
        outputs = [
            torch.func.functional_call(
                self._template[0],
                dict(zip(self._names, own, strict=True)),
                # Cloned for the allocator's alignment: see CACHE_LINE_FLOATS.
                rows.unflatten(-1, self._input_shape).clone(),
            )
            for rows, own in zip(features, weights, strict=True)
        ]
        return torch.stack(outputs)

    def member_weights(self, member: int) -> dict[str, Tensor]:
        """Live views, under the module's own names."""
        named = zip(self._names, self.stacked, strict=True)
        return {name: stacked.detach()[member] for name, stacked in named}


MemberNetwork = MemberMlp | MemberCopies
