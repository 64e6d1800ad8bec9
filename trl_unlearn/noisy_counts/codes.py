"""State representations for counting: one-hot states, or a frozen encoder's soft codes."""

import math

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import ActionValues, Array
from trl_unlearn.core.policy_module import PolicyModule, module_of


class StateCodes:
    """One-hot codes for discrete states, each stored as the state's number."""

    def __init__(self, codec: ObservationCodec) -> None:
        if any(leaf.counts is None for leaf in codec.leaves):
            raise UserError("the states are not discrete: set encoder.codes, to 64 for a start")
        self.sizes = [int(n) for leaf in codec.leaves for n in np.ravel(leaf.counts)]  # type: ignore[arg-type]
        self._codec, self.count = codec, math.prod(self.sizes)

    def of(self, observations: Array) -> Array:
        return self._codec.state_numbers(observations)

    def overlaps(self, codes: Array) -> Array:
        """Return the inner product of every two codes in each episode."""
        same: Array = codes[:, :, None] == codes[:, None, :]
        return same

    def add(self, counts: Array, slot: Array, left: Array, reached: Array, amounts: Array) -> None:
        """Add steps to `counts`. The columns of `amounts` are continuing, ending and reward."""
        columns = (reached, np.array(-2), np.array(-1))
        for column, amount in zip(columns, amounts.T, strict=True):
            np.add.at(counts, (slot, left, column), amount)

    def read(self, table: Array, codes: Array) -> Array:
        """Look up each code's action values in a table of `[actions, codes]`."""
        rows: Array = table.T[codes]
        return rows


class SoftCodes:
    """Codes that are the softmax of an encoder's outputs, so their norm is always at most 1."""

    def __init__(self, encoder: ActionValues, count: int) -> None:
        self.encoder, self.count = encoder, count

    def of(self, observations: Array) -> Array:
        logits = self.encoder.q_values(observations.reshape(1, -1, observations.shape[-1]))
        if not np.isfinite(logits).all():
            raise UserError("the encoder's output is not finite")
        codes: Array = softmax(logits.astype(float), -1)
        return codes.reshape(*observations.shape[:-1], -1)

    def overlaps(self, codes: Array) -> Array:
        products: Array = codes @ codes.swapaxes(1, 2)
        return products

    def add(self, counts: Array, slot: Array, left: Array, reached: Array, amounts: Array) -> None:
        outcomes = np.column_stack([reached * amounts[:, :1], amounts[:, 1:]])
        for each in np.unique(slot):
            counts[each] += left[slot == each].T @ outcomes[slot == each]

    def read(self, table: Array, codes: Array) -> Array:
        rows: Array = codes @ table.T
        return rows


Codes = StateCodes | SoftCodes


class TablePolicy(ActionValues):
    """A greedy policy on `q[step, action, code]`. Past the horizon it acts as at step 0."""

    def __init__(self, codes: Codes, q: Array) -> None:
        self.codes, self.q = codes, q

    def q_values(self, observations: Array, step: int = 0) -> Array:
        table = self.q[step if step < len(self.q) else 0]
        return self.codes.read(table, self.codes.of(observations))

    def module(self) -> PolicyModule:
        return TableModule(self.codes, self.q)


class TableModule(PolicyModule):
    """A `TablePolicy` in torch."""

    def __init__(self, codes: Codes, q: Array) -> None:
        super().__init__()
        self.q, self.horizon = nn.Buffer(torch.tensor(q).mT.contiguous()), len(q)
        self.encoder = module_of(codes.encoder) if isinstance(codes, SoftCodes) else None
        self._sizes = codes.sizes if isinstance(codes, StateCodes) else []

    def q_values(self, rows: Tensor, step: Tensor) -> Tensor:
        step = step.long().where(step < len(self.q), 0)
        if self.encoder is not None:
            codes = self.encoder.q_values(rows, step).double().softmax(-1)
            return (codes[:, None] @ self.q[step].double())[:, 0]
        number = torch.zeros_like(step)
        for column, size in zip(rows.long().unbind(1), self._sizes, strict=True):
            number = number * size + column
        return self.q[step, number]
