"""A perceptron's passes, forwards and back, written out on memory that is set aside once.

For small layers, autograd's bookkeeping and each new tensor cost more than the arithmetic.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from trl_unlearn.agents.nn.ensemble import MemberMlp, MemberNetwork, gradient_of, padded

# From a loss's slope at the outputs to its `joined` gradient.
Backward = Callable[[Tensor], Tensor]
# Gives the outputs and the way back. Both hold until it is called again.
Vjp = Callable[[Tensor], tuple[Tensor, Backward]]

_relu_backward = torch.ops.aten.threshold_backward.grad_input


class Pass:
    """For a fixed number of rows. It views the weights, so make it after their optimiser."""

    def __init__(self, network: MemberMlp, rows: int) -> None:
        self._weights = [layer.weight.detach() for layer in network.linears]
        self._biases = [layer.bias.detach() for layer in network.linears]
        self._values = [bias.new_empty(len(bias), rows, bias.shape[-1]) for bias in self._biases]
        self.outputs = self._values[-1][..., : network.linears[-1].outputs]

    def forward(self, inputs: Tensor) -> Tensor:
        """The inputs are `padded`."""
        for weight, bias, value in zip(self._weights, self._biases, self._values, strict=True):
            inputs = torch.baddbmm(bias, inputs, weight, out=value)
            if value is not self._values[-1]:
                value.relu_()
        return self.outputs


class RoundTrip(Pass):
    def __init__(self, network: MemberMlp, rows: int) -> None:
        super().__init__(network, rows)
        self._slopes = [torch.zeros_like(value) for value in self._values]
        self._last_slope = self._slopes[-1][..., : self.outputs.shape[-1]]
        self._transposed_weights = [weight.mT for weight in self._weights]
        self._transposed_values = [value.mT for value in self._values[:-1]]
        self._gradients = [
            (weight.new_empty(weight.shape), bias.new_empty(bias.shape))
            for weight, bias in zip(self._weights, self._biases, strict=True)
        ]
        self._parts = [part.flatten(1) for pair in self._gradients for part in pair]

    def backward(self, inputs: Tensor, slope: Tensor) -> Tensor:
        self._last_slope.copy_(slope)
        read = [inputs.mT, *self._transposed_values]
        for depth in reversed(range(len(read))):
            slope, (of_weight, of_bias) = self._slopes[depth], self._gradients[depth]
            torch.bmm(read[depth], slope, out=of_weight)
            torch.sum(slope, 1, keepdim=True, out=of_bias)
            if depth:
                below = self._slopes[depth - 1]
                torch.bmm(slope, self._transposed_weights[depth], out=below)
                _relu_backward(below, self._values[depth - 1], 0, grad_input=below)
        return torch.cat(self._parts, 1)


def make_vjp(network: MemberNetwork) -> Vjp:
    """Any network but a perceptron goes through autograd."""
    trips: dict[int, RoundTrip] = {}

    def by_hand(features: Tensor) -> tuple[Tensor, Backward]:
        inputs, rows = padded(features), features.shape[1]
        if (trip := trips.get(rows)) is None:
            assert isinstance(network, MemberMlp)
            trip = trips[rows] = RoundTrip(network, rows)
        return trip.forward(inputs), lambda slope: trip.backward(inputs, slope)

    def by_autograd(features: Tensor) -> tuple[Tensor, Backward]:
        with torch.inference_mode(False), torch.enable_grad():
            outputs = network(features.clone())

        def backward(slope: Tensor) -> Tensor:
            with torch.inference_mode(False):
                return gradient_of(outputs, network, slope.clone())

        return outputs.detach(), backward

    return by_hand if isinstance(network, MemberMlp) else by_autograd
