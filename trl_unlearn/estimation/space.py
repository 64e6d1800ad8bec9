"""Places a log's states and actions in a space in which near rows stand in for each other."""

from functools import cached_property

import numpy as np

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import Array
from trl_unlearn.data.replay import some_of
from trl_unlearn.estimation.behaviour import ROWS_PER_PASS, BehaviourModel
from trl_unlearn.estimation.episodes import Episodes
from trl_unlearn.estimation.matching import Matcher, Matches
from trl_unlearn.ops.interpolation import distinct_rows

# With more features than the first, rows are matched in the second's number of directions.
MOST_COORDINATES, DIRECTIONS = 12, 8
NEIGHBOURS, COARSE_NEIGHBOURS = 16, 32
# A decision has support if its matches lie within reach, and the log takes its action there with
# this share of an even chance.
LEAST_CHANCE = 0.02
# The reach is this many times the distance that nine in ten logged rows have to other people's,
# within these numbers of standard deviations.
REACH, LEAST_REACH, MOST_REACH, ROWS_FOR_THE_REACH = 1.5, 1.0, 3.0, 2_000
# A state that recurs this often has its actions counted, and the network is worth so many rows.
LEAST_VISITS, PRIOR_VISITS = 30, 5


class LogSpace:
    """One log's rows, with a `fine` matcher, and a `coarse` one that takes only other people's.

    `actions` are the logged ones as `scaled` gives them: indices, or else standard scores.
    """

    def __init__(self, episodes: Episodes, codecs: Codecs, is_stationary: bool) -> None:
        self._episodes, self._codec = episodes, codecs.observations
        logged, self._count = episodes.steps["action"], None
        if codecs.actions.is_discrete:  # The log may have actions that the agent lacks.
            self._count = max(codecs.actions.count, int(logged.max()) + 1)
        spread = logged.std(0, float)
        self._centre, self._spread = logged.mean(0, float), np.where(spread > 0, spread, 1)
        self.actions = self.scaled(logged)
        self._behaviour = BehaviourModel(episodes, self._codec, self.actions, self._count)
        is_wide = self._codec.feature_count > MOST_COORDINATES
        self._directions = self._behaviour.relevant_directions(DIRECTIONS) if is_wide else None
        # Time confounds if it moves the log's actions, or the agent's.
        has_clock = not is_stationary or self._behaviour.heeds_time()
        self._tick = 1 / (np.log1p(episodes.time).std() or 1) if has_clock else None
        self._coordinates = self._locate(episodes.observations, episodes.decided_at)
        points, groups = self._place(self._coordinates[: len(episodes)], self.actions)
        self.fine = Matcher(points, groups, NEIGHBOURS)
        self.coarse = Matcher(points, 2 * groups + episodes.half, COARSE_NEIGHBOURS)

    def scaled(self, actions: Array) -> Array:
        if self._count:
            return actions.astype(np.int64)
        return np.asarray((actions - self._centre) / self._spread, np.float32)

    def _locate(self, observations: Array, times: Array) -> Array:
        """Return coordinates, in standard deviations."""
        firsts, kind = distinct_rows(observations[:, : self._codec.size])
        passes = np.split(firsts, range(ROWS_PER_PASS, len(firsts), ROWS_PER_PASS))
        features = (self._behaviour.features(observations[some]).double() for some in passes)
        if (directions := self._directions) is not None:
            features = (each @ directions for each in features)
        points: Array = np.concatenate([each.numpy() for each in features])[kind]
        return np.column_stack([points, np.log1p(times) * self._tick]) if self._tick else points

    def _place(self, points: Array, actions: Array) -> tuple[Array, Array]:
        """Return the points and the groups of these actions at these coordinates."""
        if self._count:
            return points, actions
        return np.column_stack([points, actions]), np.zeros(len(points), np.int64)

    def draw_rows(
        self, observations: Array, actions: Array, time: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        points = self._locate(observations, np.full(len(actions), time))
        return self.fine.draw_rows(*self._place(points, actions), rng)

    @cached_property
    def reach(self) -> float:
        rows = some_of(len(self._episodes), ROWS_FOR_THE_REACH)
        own = self.coarse_matches(rows, self.actions[rows])
        usual = np.quantile(own.distance[own.kind].clip(max=MOST_REACH), 0.9)
        return float(np.clip(REACH * usual, LEAST_REACH, MOST_REACH))

    def is_far(self, distance: Array) -> Array:
        return distance > self.reach

    def fine_matches(self, decisions: Array, actions: Array) -> Matches:
        return self.fine.match(*self._place(self._coordinates[decisions], actions))

    def coarse_matches(self, decisions: Array, actions: Array) -> Matches:
        points, groups = self._place(self._coordinates[decisions], actions)
        half = self._episodes.half[self._episodes.decided_after[decisions]]
        return self.coarse.match(points, 2 * groups + 1 - half)

    @cached_property
    def logged_matches(self) -> Matches:
        return self.coarse_matches(np.arange(len(self._episodes)), self.actions)

    @cached_property
    def surprise(self) -> Array:
        """Each row's reward, less that of other people's rows which match it."""
        matches, reward = self.logged_matches, self._episodes.reward
        expected = (matches.weights @ self.coarse.mean_by_cell(reward))[matches.kind]
        return np.where(np.isfinite(matches.distance[matches.kind]), reward - expected, 0)

    def lacks_support(self, decisions: Array, actions: Array, matches: Matches) -> Array:
        """Return whether the log has nothing like each of these actions at its decision."""
        distance = matches.distance[matches.kind]
        is_near = (distance > 0) & ~self.is_far(distance)
        rows = self._episodes.decided_after[decisions[is_near]]
        # The density of a uniform action whose standard deviation is 1.
        even = 1 / self._count if self._count else 12 ** (-actions.shape[1] / 2)
        lacking = self.is_far(distance)
        lacking[is_near] = self._behaviour.chances(rows, actions[is_near]) < LEAST_CHANCE * even
        return lacking

    @property
    def has_propensities(self) -> bool:
        stated = self._episodes.steps.get("propensity")
        return stated is not None and not np.isnan(stated).any()

    @cached_property
    def propensities(self) -> Array:
        """The chance, or the density, of each of `actions`: as it was logged, or else as fitted."""
        rows = np.arange(len(self._episodes))
        if self.has_propensities:
            stated: Array = self._episodes.steps["propensity"]
            return stated if self._count else stated * self._spread.prod()
        fitted = self._behaviour.chances(rows, self.actions).clip(min=1e-6)
        if not self._count:
            return fitted
        state = distinct_rows(self._coordinates[rows])[1]
        visits, alike = np.bincount(state)[state], self.fine.counts[self.fine.cell]
        counted = (alike + PRIOR_VISITS * fitted) / (visits + PRIOR_VISITS)
        return np.where(visits >= LEAST_VISITS, counted, fitted)
