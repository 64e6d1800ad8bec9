"""Fitted Q evaluation, in which Q at a state and an action is a mean over the rows that match.

Where the policy does what was logged, it follows the episode. Where it does not, it goes on from
matching rows. Only means are taken, so no value can diverge, at any horizon and with no discount.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.estimation.episodes import Episodes
from trl_unlearn.estimation.matching import Matcher, Matches
from trl_unlearn.ops.importance import Estimate, mean_of

# The steps at which a row's influence is measured. Those between are taken to be alike.
MOST_MEASURED = 64
NEGLIGIBLE = 2e-4


class Visits(NamedTuple):
    """The times that an episode of the policy comes to each row and to each decision, on average.

    After `steps`, only the share `unfinished` of its episodes has not ended.
    """

    rows: Array
    decisions: Array
    steps: int
    unfinished: float


class Backup(NamedTuple):
    """The return to come at one step: after each row, cell and kind of match, and each decision."""

    time: int
    rows: Array
    cells: Array
    matched: Array
    decisions: Array


class FittedQ:
    """One policy on one log, which it leaves at the decisions `departs`, for their `matches`."""

    def __init__(
        self,
        episodes: Episodes,
        matcher: Matcher,
        departs: Array,
        matches: Matches,
        steps: int | None = None,
    ) -> None:
        self._episodes, self._matcher, self._matches = episodes, matcher, matches
        self._departs, self._goes_on = departs, episodes.horizon[:steps]

    def evaluate(self) -> tuple[Estimate, Visits]:
        """Return the estimate with each person's influence, and where the policy goes."""
        episodes, matcher, leverage = self._episodes, self._matcher, self._matches.weights.copy()
        visits, departing = self._visits(-(-len(self._goes_on) // MOST_MEASURED))
        # Without a row, the others that matched would share its weight.
        share = leverage.data / matcher.counts[leverage.indices]
        leverage.data, influence = share / (1 - share.clip(max=0.9)), np.zeros(len(episodes))
        for backup in self._backups(visits.steps):
            if (mass := departing.get(backup.time)) is not None:
                pull, usual = leverage.T @ mass, leverage.T @ (mass * backup.matched)
                influence += pull[matcher.cell] * backup.rows - usual[matcher.cell]
        start = mean_of(backup.decisions[episodes.first])
        by_episode = start.influence + np.add.reduceat(influence, episodes.first)
        return Estimate(start.value, episodes.by_person(by_episode)), visits

    def value(self) -> float:
        (first,) = (each for each in self._backups(len(self._goes_on)) if not each.time)
        return float(first.decisions[self._episodes.first].mean())

    def forecasts(self, logged: Matches) -> tuple[Array, Array]:
        """Return each row's Q and V, given the matches of the `logged` actions."""
        episodes = self._episodes
        q_values, values = np.zeros((2, len(episodes)))
        for backup in self._backups(len(self._goes_on)):
            rows = episodes.first[episodes.lengths > backup.time] + backup.time
            q_values[rows] = logged.weights[logged.kind[rows]] @ backup.cells
            values[rows] = backup.decisions[rows]
        # Where the policy follows the log, a row's own outcome must not be its forecast.
        departs = np.isin(np.arange(len(episodes)), self._departs)
        return q_values, np.where(departs, values, q_values)

    def _backups(self, steps: int) -> Iterator[Backup]:
        """Yield each step's values, from the last step to the first."""
        episodes, matches = self._episodes, self._matches
        decided = np.zeros(len(episodes.decided_after) + 1)  # The last is for after an end.
        for time in reversed(range(steps)):
            values = episodes.reward + self._goes_on[time] * decided[episodes.next_decision]
            by_cell = self._matcher.mean_by_cell(values)
            matched = matches.weights @ by_cell
            decided[: len(values)], decided[self._departs] = values, matched[matches.kind]
            yield Backup(time, values, by_cell, matched, decided)

    def _visits(self, stride: int) -> tuple[Visits, dict[int, Array]]:
        """Follow the policy forwards. Also return what departs from each measured step on."""
        episodes, matcher, matches = self._episodes, self._matcher, self._matches
        rows, decisions = np.zeros(len(episodes)), np.zeros(len(episodes.decided_after) + 1)
        deciding, to_cells = np.zeros_like(decisions), matches.weights.T.tocsr()
        deciding[episodes.first] = 1 / len(episodes.first)
        departing: dict[int, Array] = {}
        for time, goes_on in enumerate(self._goes_on):
            decisions += deciding
            mass = np.bincount(matches.kind, deciding[self._departs], len(matches.distance))
            measured = time - time % stride
            departing[measured] = departing.get(measured, 0) + mass
            deciding[self._departs] = 0
            taking = deciding[: len(rows)] + (to_cells @ mass / matcher.counts)[matcher.cell]
            rows += taking
            deciding[:] = 0
            deciding[episodes.next_decision] = goes_on * taking
            deciding[-1] = 0
            if deciding.sum() < NEGLIGIBLE:
                break
        return Visits(rows, decisions[:-1], time + 1, float(deciding.sum())), departing
