"""A log dealt among shards, whose people join one slice after another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import JOINS, Log, are_equal
from trl_unlearn.core.memory import home_for
from trl_unlearn.core.people import deal
from trl_unlearn.core.records import Batch, Steps
from trl_unlearn.core.state import State
from trl_unlearn.data.replay import clipped, join_steps, single_steps, some_of

ROWS_PER_PASS = 2**14
# Where rows are held out, one in this many is.
HELD_OUT_EVERY = 10


class Share(NamedTuple):
    """A shard's rows of the log, in the order of the rounds in which they join."""

    rows: Array
    rounds: Array

    def joined(self, round_: int) -> int:
        return int(np.searchsorted(self.rounds, round_, "right"))


# Each member's share, or None where it has no rows.
Shares = Sequence[Share | None]


def whole(log: Log) -> Share:
    return Share(np.arange(len(log)), np.zeros(len(log), int))


def deal_log(log: Log, seed: int, shards: int, slices: int) -> dict[int, Share]:
    """Deal a log's people among shards and slices, and return each shard's rows by its number.

    A shard's first slice with anyone in it joins at once, so that no round is without rows.
    """
    if not len(log):
        return {}
    shard_of, slice_of = (
        np.array([deal(seed, purpose, user, count) for user in log.users])[log.steps["user"]]
        for purpose, count in (("shard", shards), ("slice", slices))
    )
    if JOINS in log.steps:
        slice_of = np.where(log.steps[JOINS] > 0, log.steps[JOINS], slice_of)
    order, shares = np.lexsort((slice_of, shard_of)), {}
    numbers, firsts = np.unique(shard_of[order], return_index=True)
    for number, rows in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=True):
        rounds = slice_of[rows]
        shares[number] = Share(rows, np.where(rounds == rounds[0], 0, rounds))
    return shares


def first_other_round(log: Log, share: Share, other_log: Log, other_share: Share) -> int | None:
    """Return the first round in which two shares have other steps, or None if there is none."""
    count = min(len(share.rows), len(other_share.rows))
    ours, theirs = share.rows[:count], other_share.rows[:count]
    is_same = share.rounds[:count] == other_share.rounds[:count]
    for name in log.steps.keys() - {"user", "episode", JOINS}:
        is_same &= are_equal(log.steps[name][ours], other_log.steps[name][theirs])
    is_same &= _leads_on(log)[ours] == _leads_on(other_log)[theirs]
    first = count if is_same.all() else int(is_same.argmin())
    return min(
        (int(own.rounds[first]) for own in (share, other_share) if first < len(own.rows)),
        default=None,
    )


def _leads_on(log: Log) -> Array:
    """Return whether an n-step return may go on from each step to the next."""
    leads: Array = np.diff(log.steps["episode"], append=-1) == 0
    return leads


def mean_and_scale(observations: Array, rows: Array) -> tuple[Array, Array]:
    """Return each column's mean and deviation over `rows`. A gap counts as 0, as in `Features`.

    A constant column gets the scale 1.
    """
    passes = np.split(rows, range(ROWS_PER_PASS, len(rows), ROWS_PER_PASS))
    mean = sum(np.nansum(observations[some], 0, float) for some in passes) / len(rows)
    squares = sum(np.square(np.nan_to_num(observations[some]) - mean).sum(0) for some in passes)
    deviation = np.sqrt(squares / len(rows))
    return np.asarray(mean), np.where(deviation > 1e-6 * np.abs(mean) + 1e-30, deviation, 1.0)


class SlicedRows:
    """The log, on the device if it fits. Each member samples the rows that have joined its shard.

    A member without a share gets a blank row, which is no one's.
    """

    def __init__(
        self,
        log: Log,
        shares: Shares,
        generators: Sequence[np.random.Generator],
        device: torch.device,
        *,
        gamma: float,
        n_step: int,
        holds_out: bool = False,
        reward_clip: float | None = None,
    ) -> None:
        self._columns = log.steps | {"reward": clipped(log.steps["reward"], reward_clip)}
        self._blank = len(log)
        if any(share is None for share in shares):
            self._columns = {name: _with_a_blank(column) for name, column in self._columns.items()}
            self._columns["episode"][-1] = -1
        blank = Share(np.array([self._blank]), np.array([0]))
        self._shares = [share or blank for share in shares]
        home = home_for(sum(column.nbytes for column in self._columns.values()), device)
        self._records = {
            name: torch.from_numpy(column).to(home) for name, column in self._columns.items()
        }
        self._generators, self._device, self._gamma = generators, device, gamma
        self._window, self._holds_out = torch.arange(n_step, device=home), holds_out
        self.start_round(0)

    def start_round(self, round_: int) -> None:
        """From now on, sample the rows that have joined by this round."""
        self.joined = [share.rows[: share.joined(round_)] for share in self._shares]
        self._learned = self._spared = self.joined
        if self._holds_out:
            spared = slice(HELD_OUT_EVERY - 1, None, HELD_OUT_EVERY)
            self._learned = [np.delete(rows, spared) for rows in self.joined]
            # With too few rows to spare one, the others stand in.
            self._spared = [rows[spared] if len(rows[spared]) else rows for rows in self.joined]

    def sample(self, rows: int) -> Batch:
        return self._draw(self._learned, rows)

    def held_out(self, steps: int) -> Batch:
        return self._draw(self._spared, steps)

    def held(self, member: int) -> Steps:
        return single_steps(self._columns, self._gamma).at(self._learned[member])

    def some_observations(self, member: int, most: int) -> Array:
        rows = self._learned[member]
        rows = rows[some_of(len(rows), most)]
        seen: Array = self._columns["observation"][rows[rows != self._blank]]
        return seen

    def rewards(self, member: int) -> Array:
        rewards: Array = self._columns["reward"][self._learned[member]]
        return rewards

    def _draw(self, pools: Sequence[Array], rows: int) -> Batch:
        paired = zip(pools, self._generators, strict=True)
        draws = np.stack([pool[rng.integers(len(pool), size=rows)] for pool, rng in paired])
        index = torch.from_numpy(draws).to(self._window.device).unsqueeze(-1) + self._window
        last = len(self._columns["user"]) - 1
        drawn = join_steps(self._records, index.clamp(max=last), index <= last, self._gamma)
        return drawn if index.device == self._device else drawn.to(self._device)

    def member_state(self, member: int) -> State:
        return {"generator": self._generators[member].bit_generator.state}

    def load_member_state(self, member: int, state: State) -> None:
        self._generators[member].bit_generator.state = state["generator"]


def _with_a_blank(column: Array) -> Array:
    return np.concatenate([column, np.zeros((1, *column.shape[1:]), column.dtype)])
