"""A perceptron's forward and backward passes, written by hand on preallocated memory.

For small layers, autograd's bookkeeping and each new tensor cost more than the arithmetic.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trl_unlearn.agents.nn.ensemble import MemberMlp, MemberNetwork, gradient_of, padded, unpadded

# From a loss's gradient at the outputs to its `joined` gradient at the weights.
Backward = Callable[[Tensor], Tensor]
# As `torch.func.vjp`: gives the outputs and their backward pass, valid until the next call.
Vjp = Callable[[Tensor], tuple[Tensor, Backward]]

_relu_backward = torch.ops.aten.threshold_backward.grad_input
_norm = torch.native_layer_norm
_norm_backward = torch.ops.aten.native_layer_norm_backward.default
NORM_EPSILON = 1e-5  # torch's own


class Pass:
    """A forward pass on a fixed number of rows. It views the weights: make their Adam first."""

    def __init__(self, network: MemberMlp, rows: int) -> None:
        self._weights = [layer.weight.detach() for layer in network.linears]
        self._biases = [layer.bias.detach() for layer in network.linears]
        self._values = [bias.new_empty(len(bias), rows, bias.shape[-1]) for bias in self._biases]
        self.outputs = self._values[-1][..., : network.linears[-1].outputs]
        # The width that each hidden layer normalises, or 0 if it does not.
        self._normalised = [layer.outputs * network.layer_norm for layer in network.linears[:-1]]
        self._hidden = list(
            zip(self._weights, self._biases, self._values, self._normalised, strict=False)
        )
        # What each layer read in the last call, and the mean and 1 / deviation of each norm.
        self._read: list[Tensor] = []
        self._moments: list[Sequence[Tensor]] = []

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the outputs for `padded` inputs, in memory that the next call overwrites."""
        self._read, self._moments = [inputs], []
        for weight, bias, value, width in self._hidden:
            inputs = torch.baddbmm(bias, inputs, weight, out=value)
            if width:
                inputs, *own = _norm(unpadded(value, width), (width,), None, None, NORM_EPSILON)
                inputs = padded(inputs)
                self._moments.append(own)
            self._read.append(inputs.relu_())
        torch.baddbmm(self._biases[-1], inputs, self._weights[-1], out=self._values[-1])
        return self.outputs


class BackwardPass(Pass):
    """A `Pass` that can also backpropagate through its last call."""

    def __init__(self, network: MemberMlp, rows: int) -> None:
        super().__init__(network, rows)
        self._grad_values = [torch.zeros_like(value) for value in self._values]
        self._grad_outputs = self._grad_values[-1][..., : self.outputs.shape[-1]]
        self._transposed_weights = [weight.mT for weight in self._weights]
        self._gradients = [
            (weight.new_empty(weight.shape), bias.new_empty(bias.shape))
            for weight, bias in zip(self._weights, self._biases, strict=True)
        ]
        self._parts = [part.flatten(1) for pair in self._gradients for part in pair]

    def backward(self, grad_outputs: Tensor) -> Tensor:
        self._grad_outputs.copy_(grad_outputs)
        gradient = self._grad_values[-1]
        for depth in reversed(range(len(self._read))):
            of_weight, of_bias = self._gradients[depth]
            torch.bmm(self._read[depth].mT, gradient, out=of_weight)
            torch.sum(gradient, 1, keepdim=True, out=of_bias)
            if depth:
                below = self._grad_values[depth - 1]
                torch.bmm(gradient, self._transposed_weights[depth], out=below)
                _relu_backward(below, self._read[depth], 0, grad_input=below)
                gradient = self._through_norm(below, depth - 1) if self._moments else below
        return torch.cat(self._parts, 1)

    def _through_norm(self, gradient: Tensor, depth: int) -> Tensor:
        width, only_inputs = self._normalised[depth], [True, False, False]
        both = unpadded(gradient, width), unpadded(self._values[depth], width)
        found = _norm_backward(*both, [width], *self._moments[depth], None, None, only_inputs)
        return padded(found[0])


def make_vjp(network: MemberNetwork) -> Vjp:
    """Return the network's vjp: by hand for a perceptron, and by autograd for any other."""
    passes: dict[int, BackwardPass] = {}

    def manual(features: Tensor) -> tuple[Tensor, Backward]:
        inputs, rows = padded(features), features.shape[1]
        if (own := passes.get(rows)) is None:
            assert isinstance(network, MemberMlp)
            own = passes[rows] = BackwardPass(network, rows)
        return own.forward(inputs), own.backward

    def by_autograd(features: Tensor) -> tuple[Tensor, Backward]:
        with torch.inference_mode(False), torch.enable_grad():
            outputs = network(features.clone())

        def backward(grad_outputs: Tensor) -> Tensor:
            with torch.inference_mode(False):
                return gradient_of(outputs, network, grad_outputs.clone())

        return outputs.detach(), backward

    return manual if isinstance(network, MemberMlp) else by_autograd
