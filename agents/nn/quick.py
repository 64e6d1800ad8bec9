"""Runs a perceptron on a few observations without making a tensor, for acting on the CPU."""

import functools

import numpy as np
import torch

from trl_unlearn.agents.nn.ensemble import MemberMlp
from trl_unlearn.agents.nn.features import Features, Standardised
from trl_unlearn.agents.nn.manual_backward import Pass
from trl_unlearn.agents.nn.units import InputScale, Units
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.scaling import compressed


class QuickPerceptron:
    """Maps encoded observations to outputs, in memory that the next call overwrites."""

    def __init__(self, perceptron: MemberMlp, features: Features | Units) -> None:
        self._ready = functools.cache(functools.partial(_prepare, perceptron))
        units = features if isinstance(features, Units) and features.has_inputs else None
        self._scaling = units and [units.get_buffer(name).numpy() for name in InputScale._fields]

    def __call__(self, observations: Array) -> Array:
        own, inputs, outputs = self._ready(observations.shape[1])
        if self._scaling:
            mean, factor, low, high, compression = self._scaling
            observations = np.minimum(np.maximum((observations - mean) * factor, low), high)
            if np.count_nonzero(compression):
                observations = compressed(observations, compression)
        inputs[:] = observations
        own.forward()
        return outputs


@torch.inference_mode(False)
def _prepare(perceptron: MemberMlp, rows: int) -> tuple[Pass, Array, Array]:
    own = Pass(perceptron, rows)
    return own, own.inputs.numpy(), own.outputs.numpy()


def quick_perceptron(
    network: object, features: Features | Standardised | Units, codec: ObservationCodec
) -> QuickPerceptron | None:
    """Return the quick form of a network, if it is a perceptron on plain numbers on the CPU."""
    if not isinstance(network, MemberMlp) or isinstance(features, Standardised):
        return None
    is_plain = codec.is_numeric and all(leaf.scale == 1 for leaf in codec.leaves)
    is_quick = is_plain and network.linears[0].weight.is_cpu
    return QuickPerceptron(network, features) if is_quick else None
