"""A perceptron's forward and backward passes, written by hand on preallocated memory.

For small layers, autograd's bookkeeping and each new tensor cost more than the arithmetic.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trl_unlearn.agents.nn.cnn import MemberCnn
from trl_unlearn.agents.nn.ensemble import (
    CACHE_LINE_FLOATS,
    MemberCopies,
    MemberMlp,
    MemberNetwork,
    aligned,
    gradient_of,
    joined,
    trainable,
    unpadded,
)

# From a loss's gradient at the outputs to its `joined` gradient at the weights.
Backward = Callable[[Tensor], Tensor]
# As `torch.func.vjp`: gives the outputs and their backward pass, valid until the next call.
Vjp = Callable[[Tensor], tuple[Tensor, Backward]]

_relu_backward = torch.ops.aten.threshold_backward.grad_input
_norm = torch.native_layer_norm
_norm_backward = torch.ops.aten.native_layer_norm_backward.default
NORM_EPSILON = 1e-5  # torch's own


def _narrowed(width: int, rows: int) -> int:
    """Return the least padding of `width` at which each member's `[width, rows]` is aligned."""
    step = max(4, CACHE_LINE_FLOATS // math.gcd(rows, CACHE_LINE_FLOATS))
    return width + -width % step


def _bmm_in_turn(left: Tensor, right: Tensor, *, out: Tensor) -> None:
    """Multiply one member at a time, so that each gets the kernel that it would get alone."""
    for *factors, product in zip(left.split(1), right.split(1), out.split(1), strict=True):
        torch.bmm(*factors, out=product)


class Pass:
    """A forward pass on a fixed number of rows. It views the weights: make their Adam first.

    Write to `inputs`, call `forward`, and read `outputs`. Both are `[members, rows, width]`.
    """

    def __init__(self, network: MemberMlp, rows: int) -> None:
        first, last = network.linears[0], network.linears[-1]
        self._weights = [layer.weight.detach() for layer in network.linears]
        biases = [layer.bias.detach() for layer in network.linears]
        # What each layer reads. Most of the first's and the last's padding is skipped.
        self._read = [each.new_zeros(len(each), rows, each.shape[1]) for each in self._weights]
        read, written = _narrowed(first.inputs, 4), _narrowed(last.outputs, rows)
        self._read[0], self._weights[0] = self._read[0][..., :read], self._weights[0][:, :read]
        self._weights[-1] = self._weights[-1][..., :written]
        # Each hidden layer's sums, and the width that it normalises, or 0 if it does not.
        self._sums = [each.clone() if network.layer_norm else each for each in self._read[1:]]
        self._widths = [layer.outputs * network.layer_norm for layer in network.linears[:-1]]
        steps = biases, self._read, self._weights, self._sums, self._widths, self._read[1:]
        self._hidden = list(zip(*steps, strict=False))
        # A product with few columns is several times as fast transposed. But with one row, a lone
        # member would then get a matrix-vector kernel, which rounds otherwise than a batch's.
        self._written = biases[-1].new_empty(len(biases[-1]), written, rows)
        bias, read_last, weight = biases[-1][..., :written], self._read[-1], self._weights[-1]
        self._last, self._last_out = (bias.mT, weight.mT, read_last.mT), self._written
        if rows == 1:
            self._last, self._last_out = (bias, read_last, weight), self._written.view_as(bias)
        self.inputs = self._read[0][..., : first.inputs]
        self.outputs = self._written.mT[..., : last.outputs]
        # The mean and 1 / deviation of each norm in the last call.
        self._moments: list[Sequence[Tensor]] = []

    def forward(self) -> Tensor:
        self._moments = []
        for bias, inputs, weight, sums, width, outputs in self._hidden:
            torch.baddbmm(bias, inputs, weight, out=sums)
            if width:
                normal, *own = _norm(unpadded(sums, width), (width,), None, None, NORM_EPSILON)
                torch.clamp_min(normal, 0, out=unpadded(outputs, width))
                self._moments.append(own)
            else:
                sums.relu_()
        torch.baddbmm(*self._last, out=self._last_out)
        return self.outputs


class BackwardPass(Pass):
    """A `Pass` that can backpropagate through its last call.

    Write a loss's gradient at the outputs to `grad_outputs`. Then `backward` returns that at the
    weights, from the first `learning` rows. With `actions`, the other rows have a gradient too,
    which goes to that many of their first inputs, in `grad_actions`. The weights' is written to
    `gradient`, if that is given.
    """

    def __init__(
        self,
        network: MemberMlp,
        rows: int,
        learning: int,
        actions: int,
        gradient: Tensor | None = None,
    ) -> None:
        super().__init__(network, rows)
        self._bmm: Callable[..., object] = torch.bmm if learning > 1 else _bmm_in_turn
        first, last = network.linears[0], network.linears[-1]
        read = [each[:, : rows if actions else learning] for each in self._read]
        # The gradient at each layer's sums. The last is transposed, as its outputs are.
        at_last = self._written.new_zeros(*self._written.shape[:2], aligned(read[0].shape[1]))
        at_sums = [each.new_empty(each.shape) for each in read[1:]]
        at_sums.append(at_last[..., : read[0].shape[1]].mT)
        self.grad_outputs, self._at_first_sums = at_sums[-1][..., : last.outputs], at_sums[0]
        down = zip(at_sums[1:], self._weights[1:], at_sums, read[1:], strict=False)
        self._chain = [(above, weight.mT, *rest) for above, weight, *rest in down][::-1]

        if gradient is None:
            gradient = torch.zeros_like(joined(each.detach() for each in trainable(network)))
        self._gradient, self._first = gradient, first.weight.detach()
        parts = iter(self._gradient.split([each[0].numel() for each in trainable(network)], 1))
        self._products, self._places, self._made, self._bias_sums = [], [], [], []
        for layer, *both in zip(network.linears, read, at_sums, strict=True):
            inputs, grad = (each[:, :learning] for each in both)
            place = next(parts).view(layer.weight.shape)[:, : inputs.shape[-1], : grad.shape[-1]]
            factors = (grad.mT, inputs) if layer is last else (inputs.mT, grad)
            out = place = place.mT if layer is last else place
            if not place.is_contiguous():  # Another kernel would write there, and round otherwise.
                self._places.append(place)
                self._made.append(out := place.new_empty(place.shape))
            self._products.append((*factors, out))
            self._bias_sums.append((grad, next(parts)[:, : grad.shape[-1]]))

        if actions:
            grad = at_sums[0][:, learning:]
            weight = first.weight.detach()[:, : _narrowed(actions, grad.shape[1]), : grad.shape[2]]
            at_inputs = weight.new_empty(*weight.shape[:2], grad.shape[1])
            self._products.append((weight, grad.mT, at_inputs))
            self.grad_actions = at_inputs[:, :actions].mT

    def backward(self) -> Tensor:
        """Return the gradient `joined`, in memory that the next call overwrites."""
        self._backpropagate()
        for left, right, out in self._products:
            self._bmm(left, right, out=out)
        torch._foreach_copy_(self._places, self._made)
        for grad, out in self._bias_sums:
            torch.sum(grad, 1, out=out)
        return self._gradient

    def grad_inputs(self) -> Tensor:
        """Return the last `backward`'s gradient at the inputs, with any padding."""
        grad = self._at_first_sums.mT
        found = self._first.new_empty(*self._first.shape[:2], grad.shape[2])
        self._bmm(self._first[..., : grad.shape[1]], grad, out=found)
        return found.mT

    def _backpropagate(self) -> None:
        for done, (above, weight, grad, outputs) in enumerate(self._chain):
            self._bmm(above, weight, out=grad)
            _relu_backward(grad, outputs, 0, grad_input=grad)
            if self._moments:
                self._through_norm(grad, -1 - done)

    def _through_norm(self, gradient: Tensor, depth: int) -> None:
        width, kept = self._widths[depth], [self._sums[depth], *self._moments[depth]]
        if (learning := gradient.shape[1]) < kept[0].shape[1]:
            kept = [each[:, :learning].contiguous() for each in kept]
        (sums, *moments), gradient = kept, unpadded(gradient, width)
        both, only_inputs = (gradient, unpadded(sums, width)), [True, False, False]
        gradient.copy_(_norm_backward(*both, [width], *moments, None, None, only_inputs)[0])


class AutogradPass:
    """Does what a `BackwardPass` does for any network, by autograd."""

    def __init__(self, network: MemberCopies, rows: int, learning: int, actions: int) -> None:
        self._network, self._learning, self._actions = network, learning, actions
        like = trainable(network)[0]
        self.inputs = like.new_zeros(len(like), rows, network.inputs)
        with torch.no_grad():
            self.outputs: Tensor = network(self.inputs[:, :1]).repeat(1, rows, 1)
        self.grad_outputs = torch.zeros_like(self.outputs[:, : rows if actions else learning])
        self.grad_actions = torch.zeros_like(self.inputs[:, learning:, :actions])

    def forward(self) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            own, others = self.inputs[:, : self._learning], self.inputs[:, self._learning :]
            self._leaf = others.clone().requires_grad_(self._actions > 0)
            self._roots = [self._network(own.clone())]
            if others.numel():
                with torch.set_grad_enabled(self._actions > 0):
                    self._roots.append(self._network(self._leaf))
        return self.outputs.copy_(torch.cat(self._roots, 1).detach())

    def backward(self) -> Tensor:
        with torch.inference_mode(False):
            own, others = self.grad_outputs.clone().tensor_split([self._learning], 1)
            gradient = gradient_of(self._roots[0], self._network, own)
            if not self._actions:
                return gradient
            (at_inputs,) = torch.autograd.grad(self._roots[1], self._leaf, others)
        self.grad_actions.copy_(at_inputs[..., : self._actions])
        return gradient


def make_pass(
    network: MemberNetwork, rows: int, learning: int | None = None, actions: int = 0
) -> BackwardPass | AutogradPass:
    """Return a pass by hand for a perceptron, and by autograd for any other network."""
    sizes = rows, learning or rows, actions
    if isinstance(network, MemberMlp):
        return BackwardPass(network, *sizes)
    return AutogradPass(network, *sizes)


def _cnn_vjp(network: MemberCnn) -> Vjp:
    gradient = torch.zeros_like(joined(each.detach() for each in trainable(network)))
    start = sum(aligned(each[0].numel()) for each in trainable(network.encoders))
    passes = functools.cache(
        lambda rows: BackwardPass(network.head, rows, rows, 0, gradient[:, start:])
    )

    def vjp(features: Tensor) -> tuple[Tensor, Backward]:
        own, end, encoders = passes(features.shape[1]), 0, []
        for encoder, part in network.parts(features):
            found, to_filters = encoder.vjp(part) if encoder else (part, None)
            place = slice(end, end := end + found.shape[-1])
            own.inputs[..., place] = found
            encoders += [(place, to_filters)] if to_filters else []

        def backward(grad_outputs: Tensor) -> Tensor:
            own.grad_outputs.copy_(grad_outputs)
            own.backward()
            above = own.grad_inputs()
            gradient[:, :start] = joined(each for at, of in encoders for each in of(above[..., at]))
            return gradient

        return own.forward(), backward

    return vjp


def make_vjp(network: MemberNetwork | MemberCnn) -> Vjp:
    if isinstance(network, MemberCnn):
        return _cnn_vjp(network)
    passes = functools.cache(functools.partial(make_pass, network))

    def vjp(features: Tensor) -> tuple[Tensor, Backward]:
        own = passes(features.shape[1])
        own.inputs.copy_(unpadded(features, own.inputs.shape[-1]))

        def backward(grad_outputs: Tensor) -> Tensor:
            own.grad_outputs.copy_(grad_outputs)
            return own.backward()

        return own.forward(), backward

    return vjp
