"""A policy as a program, from raw observations to actions as the environment has them."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.agents.mentor.gate import Gate, GatedPolicy
from trl_unlearn.agents.mentor.neighbours import reach_of
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.spaces import Codecs, Description, Leaf, ObservationCodec
from trl_unlearn.exporting.markdown import code
from trl_unlearn.exporting.programs import EXAMPLE_ROWS, Port, Program
from trl_unlearn.exporting.values import TableValues, values_of


class Familiar(nn.Module):
    """Which actions the gate allows for each row, `[n, actions]`."""

    def __init__(self, gate: Gate, actions: int) -> None:
        super().__init__()
        points, taken = gate.remembered()
        self.metric, self.points = torch.tensor(gate.metric), torch.tensor(points)
        self.taken = nn.functional.one_hot(torch.tensor(taken), actions).float()
        # A tensor, since ONNX would round a plain number to float32.
        self.limit = torch.tensor(reach_of(gate.radius) ** 2, dtype=torch.float64)

    def forward(self, rows: Tensor) -> Tensor:
        if not len(self.points):
            return rows.new_zeros(rows.shape[0], self.taken.shape[1], dtype=torch.bool)
        # Not expanded: categories lie so far apart that the squares would cancel.
        gaps = (rows.double() @ self.metric)[:, None] - self.points
        return ((gaps * gaps).sum(-1) < self.limit).float() @ self.taken > 0


class Acting(nn.Module):
    """Gives the actions and, under a gate, also where it would ask instead."""

    def __init__(self, policy: Policy, codecs: Codecs) -> None:
        super().__init__()
        self._codec, self._action_space = codecs.observations, codecs.actions.description
        self.familiar, self._substitutes = None, False
        if isinstance(policy, GatedPolicy):
            self.familiar = Familiar(policy.gates[0], codecs.actions.count)
            self._substitutes, policy = policy.substitutes, policy.policy
        self.values = values_of(policy)
        actions = [codecs.actions.decode(index) for index in range(codecs.actions.count)]
        self.tables = [
            torch.tensor(np.array([_part(action, leaf) for action in actions], np.int64))
            for leaf in ObservationCodec(self._action_space).leaves
        ]

    def _encoded(self, observation: Any) -> Tensor:
        dtype, parts = torch.uint8 if self._codec.dtype == np.uint8 else torch.float32, []
        for leaf in self._codec.leaves:
            values = _part(observation, leaf).reshape(-1, leaf.size)
            if leaf.start is not None:
                values = values.long() - torch.tensor(leaf.start)
            parts.append(values.to(dtype))
        return torch.cat(parts, 1)

    def _is_finite(self, observation: Any) -> Tensor:
        """Check the raw values, since a cast to a category or a byte hides a NaN."""
        raw = [_part(observation, leaf).reshape(-1, leaf.size) for leaf in self._codec.leaves]
        return torch.cat([each.float() for each in raw], 1).isfinite().all(1)

    def _decoded(self, index: Tensor) -> Any:
        return _nested(self._action_space, (table[index] for table in self.tables))

    def forward(self, observation: Any, step: Tensor | None = None) -> Any:
        rows = self._encoded(observation)
        if self.familiar is not None:
            is_finite = self._is_finite(observation)
            rows = rows.where(is_finite[:, None], 0)
        q_values = self.values(rows) if step is None else self.values(rows, step)
        best = q_values.argmax(1)
        if self.familiar is None:
            return self._decoded(best)
        allowed = self.familiar.forward(rows) & is_finite[:, None]
        if not self._substitutes:
            return self._decoded(best), ~allowed.gather(1, best[:, None])[:, 0]
        ask = ~allowed.any(1)
        return self._decoded(best.where(ask, q_values.where(allowed, -math.inf).argmax(1))), ask


def policy_program(policy: Policy, codecs: Codecs) -> Program:
    module, codec = Acting(policy, codecs), codecs.observations
    inputs = _ports("observation", codec.leaves)
    outputs = _ports("action", ObservationCodec(codecs.actions.description).leaves, torch.int64)
    parts = map(_example, codec.leaves, inputs)
    example: tuple[Any, ...] = (_nested(codec.description, parts),)
    arguments, results = "observation", "action"
    if isinstance(module.values, TableValues):
        meaning = (
            f"Steps taken in the episode. From {len(module.values.q)} on, it acts as at step 0"
        )
        inputs.append(Port("step", torch.int64, (), meaning))
        example, arguments = (*example, torch.zeros(EXAMPLE_ROWS).long()), "observation, step"
    if module.familiar is not None:
        meaning = "Where it is true, ask the mentor: the action is only a guess"
        outputs.append(Port("ask", torch.bool, (), meaning))
        results = "action, ask"
    return Program("policy", module, example, inputs, outputs, f"{results} = policy({arguments})")


def _part(value: Any, leaf: Leaf) -> Any:
    return functools.reduce(operator.getitem, leaf.path, value)


def _nested(space: Description, leaves: Iterator[Tensor]) -> Any:
    if "parts" not in space:
        return next(leaves)
    parts = {key: _nested(part, leaves) for key, part in space["parts"]}
    return parts if space["type"] == "Dict" else tuple(parts.values())


def _example(leaf: Leaf, port: Port) -> Tensor:
    lowest = np.zeros(leaf.size) if leaf.start is None else leaf.start
    return torch.tensor(np.array([lowest.reshape(leaf.shape)] * EXAMPLE_ROWS), dtype=port.dtype)


def _ports(name: str, leaves: Sequence[Leaf], dtype: torch.dtype | None = None) -> list[Port]:
    ports = []
    for at, leaf in enumerate(leaves):
        own, meaning = torch.float32, "Numbers, as the environment has them"
        if leaf.counts is not None and leaf.start is not None:
            low, high = leaf.start.min(), (leaf.start + leaf.counts).max() - 1
            own, meaning = torch.int64, f"From {low} to {high}, as the environment has them"
        elif leaf.is_bytes:
            own = torch.uint8
        if leaf.path:
            meaning += ". It is " + code(name + "".join(f"[{key!r}]" for key in leaf.path))
        ports.append(Port(f"{name}_{at}" if leaf.path else name, dtype or own, leaf.shape, meaning))
    return ports
