"""Tests what fitted Q assumes: that earlier actions matter only through the features."""

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.estimation.decisions import Decisions
from trl_unlearn.estimation.episodes import Episodes

STANDARD_ERRORS = 3


def history_bias(episodes: Episodes, decisions: Decisions, surprise: Array) -> float:
    """Return how far the return may be off, if rewards depend on having acted as the agent would.

    `surprise` is each reward less that of its matches. Where the agent agrees with the log, it is
    regressed on the episode's agreements so far, among rows of one step.
    """
    weight, time = decisions.agreement.astype(float), episodes.time
    before = weight.cumsum() - weight
    before -= before[episodes.first][episodes.episode]
    at_each_step = np.bincount(time, weight * before) / np.bincount(time, weight).clip(min=1e-30)
    excess = before - at_each_step[time]
    if (spread := float(weight @ excess**2)) < 1e-9:
        return 0.0
    slope = float((weight * excess) @ surprise) / spread
    by_person = np.bincount(episodes.person, weight * excess * (surprise - slope * excess))
    if abs(slope) * spread <= STANDARD_ERRORS * np.linalg.norm(by_person):
        return 0.0
    more_often = decisions.consistency - float(weight.mean())
    return abs(slope * more_often) * float(time.sum()) / len(episodes.first)
