"""Turns episodes into counts: for each action, the sum of code(s) ⊗ (code(s'), ended, reward)."""

import math
from dataclasses import dataclass

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.noisy_counts.codes import Codes, SoftCodes
from trl_unlearn.noisy_counts.episodes import Episodes

NUMBERS_PER_PASS = 2**20


def largest_norm(horizon: int, by_step: bool) -> float:
    """Bound the L2 norm of an episode's counts. A step adds at most 1 to a count and a reward."""
    return math.sqrt(2 * horizon) if by_step else math.sqrt(2) * horizon


@dataclass(frozen=True)
class TransitionCounter:
    """Sums the counts of episodes, each clipped to an L2 norm of at most `norm`."""

    codes: Codes
    actions: int
    horizon: int
    by_step: bool
    reward_bound: float
    norm: float

    @property
    def shape(self) -> tuple[int, int, int, int]:
        blocks = self.horizon if self.by_step else 1
        return blocks, self.actions, self.codes.count, self.codes.count + 2

    def __call__(self, episodes: Episodes) -> Array:
        counts = np.zeros(self.shape)
        width = self.codes.count if isinstance(self.codes, SoftCodes) else 1
        per_pass = max(1, NUMBERS_PER_PASS // (self.horizon * max(self.horizon, width)))
        for first in range(0, len(episodes.lengths), per_pass):
            chunk = episodes.between(first, first + per_pass)
            self._add(counts.reshape(-1, *self.shape[2:]), chunk)
        return counts

    def _add(self, counts: Array, episodes: Episodes) -> None:
        steps, lengths = np.arange(self.horizon), episodes.lengths[:, None]
        taken = steps < lengths
        ended = (steps == lengths - 1) & episodes.terminated[:, None]
        rewards = np.clip(episodes.rewards.astype(float) / self.reward_bound, -1, 1)
        amounts = np.stack([taken & ~ended, ended, taken * rewards], -1)
        slots = episodes.actions + self.by_step * self.actions * steps
        codes = self.codes.of(episodes.observations)
        if self.norm < largest_norm(self.horizon, self.by_step):
            norms = _norms(self.codes.overlaps(codes), slots, amounts)
            amounts *= (self.norm / np.maximum(norms, self.norm))[:, None, None]
        left, reached = codes[:, :-1][taken], codes[:, 1:][taken]
        self.codes.add(counts, slots[taken], left, reached, amounts[taken])


def _norms(overlaps: Array, slots: Array, amounts: Array) -> Array:
    """Compute each episode's norm from its steps' inner products, without building its table."""
    sources = overlaps[:, :-1, :-1] * (slots[:, :, None] == slots[:, None, :])
    going, rest = amounts[..., :1], amounts[..., 1:]
    outcomes = overlaps[:, 1:, 1:] * going * going.swapaxes(1, 2) + rest @ rest.swapaxes(1, 2)
    norms: Array = np.sqrt(np.maximum((sources * outcomes).sum((1, 2)), 0))
    return norms
