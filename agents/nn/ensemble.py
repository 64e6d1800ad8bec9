"""Networks with a member axis: `[members, rows, features]` in, `[members, rows, outputs]` out.

Every parameter has the member as its first axis, and no member's output depends on another's.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from trl_unlearn.core.modules import trainable_in_eval_mode
from trl_unlearn.core.state import copy_into

# The CPU's matrix kernels round differently at different memory alignments. With widths that are
# whole cache lines, a member computes the same bits among others as it does alone.
CACHE_LINE_FLOATS = 16


def aligned(width: int) -> int:
    return width + -width % CACHE_LINE_FLOATS


def padded(values: Tensor) -> Tensor:
    """Pad the last axis with zeros, to an aligned width."""
    lacking = -values.shape[-1] % CACHE_LINE_FLOATS
    return torch.constant_pad_nd(values, (0, lacking)) if lacking else values


def unpadded(values: Tensor, width: int) -> Tensor:
    return values if values.shape[-1] == width else values[..., :width]


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def joined(parts: Iterable[Tensor]) -> Tensor:
    """Flatten and join one tensor for each parameter, into a padded row for each member."""
    return torch.cat([padded(part.reshape(len(part), -1)) for part in parts], 1)


def gradient_of(outputs: Tensor, network: nn.Module, grad_outputs: Tensor | None = None) -> Tensor:
    """Return autograd's gradient, `joined`. By default the outputs are the members' losses."""
    grad_outputs = torch.ones_like(outputs) if grad_outputs is None else grad_outputs
    return joined(
        torch.autograd.grad(outputs, trainable(network), grad_outputs, materialize_grads=True)
    )


class MemberLinear(nn.Module):
    """Each member's `nn.Linear`, padded to aligned widths.

    The padding starts at zero and gets no gradient, so it stays there.
    """

    def __init__(self, members: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.inputs, self.outputs = members[0].in_features, members[0].out_features
        count, inputs, outputs = len(members), aligned(self.inputs), aligned(self.outputs)
        self.weight = nn.Parameter(torch.zeros(count, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(count, 1, outputs))
        for member, layer in enumerate(members):
            copy_into(self.member_weights(member), layer.state_dict())

    def member_weights(self, member: int) -> dict[str, Tensor]:
        """Return views of a member's weights, unpadded and laid out as `nn.Linear` has them."""
        return {
            "weight": self.weight.detach()[member, : self.inputs, : self.outputs].T,
            "bias": self.bias.detach()[member, 0, : self.outputs],
        }


class MemberMlp(nn.Module):
    """ReLU perceptrons in one batched pass, started from each member's `nn.Linear` layers.

    With `layer_norm`, each hidden layer is normalised before its ReLU, with no gain or bias.
    """

    def __init__(self, members: Sequence[Sequence[nn.Linear]], layer_norm: bool = False) -> None:
        super().__init__()
        self.layer_norm = layer_norm
        # A plain list as well, since indexing a ModuleList costs as much as a small layer does.
        self.linears = [MemberLinear(layers) for layers in zip(*members, strict=True)]
        self.layers = nn.ModuleList(self.linears)

    def forward(self, features: Tensor) -> Tensor:
        *inner, last = self.linears
        hidden = padded(features)
        for layer in inner:
            hidden = torch.baddbmm(layer.bias, hidden, layer.weight)
            if self.layer_norm:
                hidden = padded(torch.layer_norm(unpadded(hidden, layer.outputs), [layer.outputs]))
            hidden = hidden.relu_()
        return torch.baddbmm(last.bias, hidden, last.weight)[..., : last.outputs]

    def member_weights(self, member: int) -> dict[str, Tensor]:
        return {
            f"{depth}.{name}": view
            for depth, layer in enumerate(self.linears)
            for name, view in layer.member_weights(member).items()
        }


def _in_cache_lines(members: Sequence[Tensor]) -> Tensor:
    """Stack each member's tensor as a flat row, padded with zeros to whole cache lines."""
    rows = torch.stack([each.detach().flatten() for each in members])
    line = CACHE_LINE_FLOATS * torch.float32.itemsize // rows.element_size()
    return torch.constant_pad_nd(rows, (0, -rows.shape[1] % line))


class MemberCopies(nn.Module):
    """Any module, with its weights stacked, run for one member after another.

    It runs in evaluation mode: dropout would draw on a generator that the members share.
    """

    def __init__(self, members: Sequence[nn.Module], input_shape: tuple[int, ...]) -> None:
        super().__init__()
        self._input_shape, self.inputs = input_shape, math.prod(input_shape)
        # In a tuple, so that its own weights, which are never used, stay out of `parameters()`.
        self._template = (trainable_in_eval_mode(members[0]),)
        tensors = [
            dict(module.named_parameters()) | dict(module.named_buffers()) for module in members
        ]
        self._shapes = {name: first.shape for name, first in tensors[0].items()}
        self.stacked = nn.ParameterList(
            nn.Parameter(_in_cache_lines([own[name] for own in tensors]), first.requires_grad)
            for name, first in tensors[0].items()
        )

    def _shaped(self, rows: Iterable[Tensor]) -> dict[str, Tensor]:
        """Return views of one member's rows, with the module's own names and shapes."""
        named = zip(self._shapes.items(), rows, strict=True)
        return {name: unpadded(row, shape.numel()).view(shape) for (name, shape), row in named}

    def forward(self, features: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled():  # What a module caches, it may later train through.
            with torch.inference_mode(False), torch.no_grad():
                return self.forward(features)
        features = features[..., : self.inputs]  # Without any padding.
        weights = zip(*(stacked.unbind() for stacked in self.stacked), strict=True)
        outputs = [
            torch.func.functional_call(
                self._template[0],
                self._shaped(own),
                # Cloned for the allocator's alignment: see CACHE_LINE_FLOATS.
                rows.unflatten(-1, self._input_shape).clone(),
            )
            for rows, own in zip(features, weights, strict=True)
        ]
        return torch.stack(outputs)

    def with_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and what the first linear layer reads. Without one, that is them."""
        read: list[Tensor] = []

        def note(_layer: nn.Module, given: tuple[Tensor, ...]) -> None:
            if given[0].ndim == 2 and given[0].shape[0] == features.shape[1]:
                read.append(given[0])

        with ExitStack() as hooks:
            for layer in self._template[0].modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(note))
            outputs = self.forward(features)
        return outputs, torch.stack(read[:: len(read) // len(features)]) if read else outputs

    def member_weights(self, member: int) -> dict[str, Tensor]:
        """Return views of a member's weights, under the module's own names."""
        return self._shaped(stacked.detach()[member] for stacked in self.stacked)


MemberNetwork = MemberMlp | MemberCopies
