"""Makes a BERT-like classifier read the mean of its tokens, with weights alone.

Such a classifier reads its first token, which a frozen encoder was not trained to fill. One more
layer, whose attention is uniform, puts the mean there. The result is still a stock model, so plain
`transformers` loads it.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import nn

# The mean must drown the layer's residual input, and still fit in half precision.
GAIN = 1000.0
# The layer before the head then works in the nearly straight part of its tanh or ReLU.
BRIDGE_SCALE = 0.5


class PoolingLayout(NamedTuple):
    """The names of the modules that `pool_by_mean` sets, in one architecture."""

    layers: str
    bridge: str
    value: str = "attention.self.value"
    output: str = "attention.output.dense"
    bridge_bias: float = 0.0


LAYOUTS = {
    "bert": PoolingLayout("bert.encoder.layer", "bert.pooler.dense"),
    "roberta": PoolingLayout("roberta.encoder.layer", "classifier.dense"),
    "xlm-roberta": PoolingLayout("roberta.encoder.layer", "classifier.dense"),
    "distilbert": PoolingLayout(
        "distilbert.transformer.layer",
        "pre_classifier",
        "attention.v_lin",
        "attention.out_lin",
        1.0,
    ),
}


@torch.no_grad()
def pool_by_mean(classifier: Any, depth: float) -> list[str]:
    """Keep this share of the layers, and add the averaging one, if the layout is known.

    Returns the modules that must stay fixed.
    """
    if (layout := LAYOUTS.get(classifier.config.model_type)) is None:
        return []
    layers = classifier.get_submodule(layout.layers)
    del layers[max(1, round(depth * len(layers))) :]
    averaging = copy.deepcopy(layers[-1])
    for weight in averaging.parameters():
        weight.zero_()
    for part in averaging.modules():
        if isinstance(part, nn.LayerNorm):
            part.reset_parameters()
    nn.init.eye_(averaging.get_submodule(layout.value).weight)
    nn.init.eye_(averaging.get_submodule(layout.output).weight).mul_(GAIN)
    layers.append(averaging)
    classifier.config.num_hidden_layers = len(layers)

    bridge = classifier.get_submodule(layout.bridge)
    nn.init.eye_(bridge.weight).mul_(BRIDGE_SCALE)
    bridge.bias.fill_(layout.bridge_bias)
    return [f"{layout.layers}.{len(layers) - 1}", layout.bridge]
