"""A log dealt among shards, whose people join one slice after another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import deal
from trl_unlearn.core.records import Batch, Transitions
from trl_unlearn.core.state import State
from trl_unlearn.data.replay import join_steps

ROWS_PER_PASS = 2**14


class Share(NamedTuple):
    """A shard's rows of the log, in the order of the rounds in which they join."""

    rows: Array
    rounds: Array

    def joined(self, round_: int) -> int:
        return int(np.searchsorted(self.rounds, round_, "right"))


def deal_log(log: Log, seed: int, shards: int, slices: int) -> dict[int, Share]:
    """A shard's first slice with anyone in it joins at once, so that no round is without rows."""
    shard_of, slice_of = (
        np.array([deal(seed, purpose, user, piles) for user in log.users])[log.steps["user"]]
        for purpose, piles in (("shard", shards), ("slice", slices))
    )
    order, shares = np.lexsort((slice_of, shard_of)), {}
    numbers, firsts = np.unique(shard_of[order], return_index=True)
    for number, rows in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=True):
        rounds = slice_of[rows]
        shares[number] = Share(rows, np.where(rounds == rounds[0], 0, rounds))
    return shares


def mean_and_scale(observations: Array, rows: Array) -> tuple[Array, Array]:
    """Of each column. One that does not vary keeps its scale."""
    passes = np.split(rows, range(ROWS_PER_PASS, len(rows), ROWS_PER_PASS))
    mean = sum(observations[some].sum(0, dtype=float) for some in passes) / len(rows)
    squares = sum(np.square(observations[some] - mean).sum(0) for some in passes)
    deviation = np.sqrt(squares / len(rows))
    return np.asarray(mean), np.where(deviation > 1e-6 * np.abs(mean) + 1e-30, deviation, 1.0)


class SlicedRows:
    """The log on the training device. Each member samples the rows that have joined its shard."""

    def __init__(
        self,
        log: Log,
        shares: Sequence[Share],
        generators: Sequence[np.random.Generator],
        device: torch.device,
        *,
        gamma: float,
        n_step: int,
    ) -> None:
        columns: State = {name: torch.from_numpy(column) for name, column in log.steps.items()}
        self._records = Transitions(**columns, batch_size=(len(log),)).to(device)
        self._shares, self._generators = shares, generators
        self._device, self._gamma = device, gamma
        self._window = torch.arange(n_step, device=device)
        self.joined: list[Array] = []

    def admit(self, round_: int) -> None:
        self.joined = [share.rows[: share.joined(round_)] for share in self._shares]

    def sample(self, rows: int) -> Batch:
        pools = zip(self.joined, self._generators, strict=True)
        draws = np.stack([pool[rng.integers(len(pool), size=rows)] for pool, rng in pools])
        index = torch.from_numpy(draws).to(self._device).unsqueeze(-1) + self._window
        last = len(self._records) - 1
        return join_steps(self._records, index.clamp(max=last), index <= last, self._gamma)

    def member_state(self, member: int) -> State:
        return {"generator": self._generators[member].bit_generator.state}

    def load_member_state(self, member: int, state: State) -> None:
        self._generators[member].bit_generator.state = state["generator"]
