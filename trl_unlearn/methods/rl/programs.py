"""Describes an agent for export: its module, an example input, and its inputs and outputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.agents.action_module import ActionModule, MaskArgument, nested
from trl_unlearn.core.codecs import Codecs, ObservationCodec
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.masks import MASK
from trl_unlearn.core.spaces import Leaf
from trl_unlearn.exporting.markdown import code
from trl_unlearn.exporting.programs import EXAMPLE_ROWS, Port, Program


def policy_program(policy: Policy, codecs: Codecs) -> Program:
    module, codec = ActionModule(policy, codecs), codecs.observations
    inputs = _ports("observation", codec)
    outputs = _ports("action", module.actions, module.decoder.dtype)
    parts = map(_example, codec.leaves, inputs)
    example: tuple[Any, ...] = (nested(codec.description, parts),)
    arguments, results = "observation", "action"
    if (horizon := module.policy.horizon) is not None:
        meaning = f"Steps taken in the episode. From {horizon} on, it acts as at step 0"
        inputs.append(Port("step", torch.int64, (), meaning))
        example, arguments = (*example, torch.zeros(EXAMPLE_ROWS).long()), "observation, step"
    if codec.appends_mask:
        inputs.append(Port(MASK, torch.bool, (codec.mask_size,), "True for each legal action"))
        masks = torch.ones(EXAMPLE_ROWS, codec.mask_size, dtype=torch.bool)
        example, arguments = (*example, masks), f"observation, {MASK}"
    if module.policy.can_ask:
        meaning = "Where it is true, ask the mentor: the action is only a guess"
        outputs.append(Port("ask", torch.bool, (), meaning))
        results = "action, ask"
    called = MaskArgument(module) if codec.appends_mask else module
    return Program("policy", called, example, inputs, outputs, f"{results} = policy({arguments})")


def _example(leaf: Leaf, port: Port) -> Tensor:
    lowest = np.zeros(leaf.size) if leaf.start is None else leaf.start
    return torch.tensor(np.array([lowest.reshape(leaf.shape)] * EXAMPLE_ROWS), dtype=port.dtype)


def _ports(name: str, codec: ObservationCodec, dtype: torch.dtype | None = None) -> list[Port]:
    ports = []
    for at, leaf in enumerate(codec.leaves):
        own, meaning = torch.float32, "Numbers, as the environment has them"
        if leaf.counts is not None and leaf.start is not None:
            low, high = leaf.start.min(), (leaf.start + leaf.counts).max() - 1
            own, meaning = torch.int64, f"From {low} to {high}, as the environment has them"
        elif leaf.is_bytes:
            own = torch.uint8
        elif codec.dtype == np.float64 and (leaf.needs_float64 or not leaf.path):
            own = torch.float64
        if leaf.path:
            meaning += ". It is " + code(name + "".join(f"[{key!r}]" for key in leaf.path))
        ports.append(Port(f"{name}_{at}" if leaf.path else name, dtype or own, leaf.shape, meaning))
    return ports
