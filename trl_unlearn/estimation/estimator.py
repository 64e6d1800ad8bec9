"""Estimates a policy's return from logged episodes in three ways, and picks the one to believe."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trl_unlearn.agents.masking import SamplingPolicy, logits_of
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, Policy
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import deal
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import State
from trl_unlearn.estimation.decisions import Decisions, greedy_decisions, sampled_decisions
from trl_unlearn.estimation.drift import remembering, replay
from trl_unlearn.estimation.episodes import Episodes
from trl_unlearn.estimation.fitted_q import FittedQ
from trl_unlearn.estimation.history import history_bias
from trl_unlearn.estimation.space import LogSpace
from trl_unlearn.ops.importance import (
    Estimate,
    effective_count,
    margin,
    mean_of,
    running_weights,
    weighted_sum,
)

MOST_ROWS, MOST_FEATURES, MOST_STEPS = 1_000_000, 2_048, 10_000
# The least overlap for a number, and for an interval.
OVERLAP_FOR_A_NUMBER, OVERLAP_FOR_AN_INTERVAL = 0.5, 0.9
MOST_UNFINISHED = 0.05
# Episodes longer than the first may drift. Past the second, that is all that is checked.
SHORT, LONG = 5, 100
# The least effective people for fitted Q, and for importance weights.
LEAST_PEOPLE, LEAST_WEIGHTED_PEOPLE = 10, 50


class Figures(NamedTuple):
    """One estimator's value and interval, and the `reason` for any that is None."""

    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    reason: str | None = None

    @classmethod
    def around(cls, value: float, half_width: float) -> "Figures":
        return cls(value, value - half_width, value + half_width)


def headline(fitted: Figures, robust: Figures) -> str:
    """Prefer the doubly robust estimate, unless fitted Q's interval is well inside its own."""
    if robust.low is None or robust.high is None:
        return "fitted_q"
    if fitted.low is None or fitted.high is None:
        return "doubly_robust"
    is_narrow = fitted.high - fitted.low < (robust.high - robust.low) / 2
    is_inside = robust.low <= fitted.low and fitted.high <= robust.high
    return "fitted_q" if is_narrow and is_inside else "doubly_robust"


def require_estimable(codecs: Codecs, log: Log | None = None) -> None:
    if (width := codecs.observations.feature_count) > MOST_FEATURES:
        raise UserError(
            f"a return is estimated from a log for up to {MOST_FEATURES:,} features, not {width:,}"
        )
    if log and (longest := Episodes(log).longest) > MOST_STEPS:
        raise UserError(
            f"a return is estimated from episodes of up to {MOST_STEPS:,} steps, and one has "
            f"{longest:,}: split them with a column `episode`"
        )


def _some_people(log: Log) -> Log:
    """Keep about `MOST_ROWS` rows, of whole people who are chosen by a hash."""
    order = np.argsort([deal(0, "estimated", user, 2**62) for user in log.users])
    rows = np.bincount(log.steps["user"], minlength=len(order))[order]
    return log.take(np.isin(log.steps["user"], order[rows.cumsum() - rows < MOST_ROWS]))


class ReturnEstimator:
    """Holds all that depends on the log alone. Unless `is_stationary`, policies heed the step."""

    def __init__(self, log: Log, codecs: Codecs, is_stationary: bool = True) -> None:
        require_estimable(codecs, log)
        self._episodes = whole = Episodes(log)
        self._of_the_log = _own_return(whole)
        if len(log) > MOST_ROWS:
            self._episodes = Episodes(_some_people(log))
        self._space = LogSpace(self._episodes, codecs, is_stationary)
        self._is_stationary = is_stationary
        self._carried = remembering(self._episodes, codecs.observations)

    def estimate(self, policy: Policy, samples: bool = False) -> State:
        """Return the figures of `eval --data`. With `samples`, the policy draws its actions."""
        episodes, space = self._episodes, self._space
        if samples:
            decisions = sampled_decisions(episodes, logits_of(policy))
        else:
            decisions = greedy_decisions(episodes, policy, space.scaled, self._is_stationary)
        acting = SamplingPolicy(policy, generator(0, "replayed")) if samples else policy
        follows, rows = np.zeros(len(decisions.action), bool), len(episodes)
        follows[:rows] = (decisions.action[:rows] == space.actions).reshape(rows, -1).all(1)
        departs, action = np.flatnonzero(~follows), decisions.action[~follows]

        @functools.cache
        def coarse(steps: int) -> FittedQ:
            matches = space.coarse_matches(departs, action)
            return FittedQ(episodes, space.coarse, departs, matches, steps)

        fitted, overlap, steps = self._fitted_q(decisions, departs, acting, coarse)

        weights = running_weights(decisions.likelihood / space.propensities, episodes.time)
        people = effective_count(episodes.by_person(weights[episodes.last]))
        if reason := _against_weights(weights[episodes.last], people):
            weighted = robust = Figures(reason=reason)
        else:
            both = (
                weighted_sum(episodes.reward, weights, episodes.time),
                self._doubly_robust(coarse(steps), weights),
            )
            # A kernel smooths the rewards in one, and only the TD errors in the other.
            bias = abs(both[0].value - both[1].value) * (space.actions.ndim > 1)
            weighted, robust = (
                self._figures(each.value, episodes.by_person(each.influence), people, bias)
                for each in both
            )
        found = {"fitted_q": fitted, "importance_sampling": weighted, "doubly_robust": robust}
        return {
            **found[best := headline(fitted, robust)]._asdict(),
            "estimator": best,
            **self._of_the_log,
            "overlap": overlap,
            "effective_people": people,
            "agreement": float(decisions.agreement.mean()),
            "propensities": "logged" if space.has_propensities else "fitted",
            "estimators": {name: each._asdict() for name, each in found.items()},
        }

    def _figures(self, value: float, influence: Array, people: float, bias: float) -> Figures:
        """Put an interval around a value. People who all fared alike may hide 3 who would not."""
        if not (span := float(np.ptp(self._episodes.returns))):
            return Figures(value, reason="every logged episode has the same return")
        return Figures.around(value, max(margin(influence, people), 3 / people * span) + bias)

    def _fitted_q(
        self, decisions: Decisions, departs: Array, policy: Policy, coarse: Callable[[int], FittedQ]
    ) -> tuple[Figures, float, int]:
        """Return its figures, the share of the policy's steps with support, and the most steps."""
        episodes, space = self._episodes, self._space
        matches = space.fine_matches(departs, action := decisions.action[departs])
        (value, influence), visits = FittedQ(episodes, space.fine, departs, matches).evaluate()
        blind = departs[space.lacks_support(departs, action, matches)]
        # Where no row at all has its action, the rest of the episode is unknown too.
        stranded = visits.decisions[departs[np.isinf(matches.distance[matches.kind])]].sum()
        lacking = float(max(visits.decisions[blind].sum() / visits.decisions.sum(), stranded))

        # Two ways to match differ by about as much as either misleads.
        bias, length = 0.0, float(visits.rows.sum())
        if not (drifts := self._carried.any() and length > SHORT) or visits.steps <= LONG:
            bias = abs(coarse(visits.steps).value() - value)
            bias += history_bias(episodes, decisions, space.surprise)
        if drifts:

            def act(seen: Array, time: int) -> Array:
                return space.scaled(policy.act(seen[None], time)[0])

            returns, lost = replay(episodes, space, act, self._carried, length)
            gap, noise = returns.mean() - value, margin(mean_of(returns).influence, len(returns))
            if (drift := float(abs(gap) - noise)) > 0:
                value, bias = value + math.copysign(drift, gap), bias + drift + noise
            lacking = max(lacking, lost)

        overlap, people = (
            max(1 - lacking, 0),
            effective_count(np.bincount(episodes.person, visits.rows)),
        )
        if overlap < OVERLAP_FOR_A_NUMBER:
            figures = Figures(reason=_unlike(overlap))
        elif visits.unfinished > MOST_UNFINISHED:
            figures = Figures(reason="the agent's episodes would far outlast any that was logged")
        elif people < LEAST_PEOPLE:
            figures = Figures(reason=_too_few(people, LEAST_PEOPLE))
        elif overlap < OVERLAP_FOR_AN_INTERVAL:
            figures = Figures(value, reason=_unlike(overlap))
        else:  # A step without support may lead anywhere.
            bias += lacking * float(np.ptp(episodes.returns))
            figures = self._figures(value, influence, people, bias)
        return figures, overlap, visits.steps

    def _doubly_robust(self, forecast: FittedQ, weights: Array) -> Estimate:
        """Correct fitted Q's value of the first states by the weighted TD errors."""
        episodes = self._episodes
        q_values, values = forecast.forecasts(self._space.logged_matches)
        following = np.append(values[1:], 0)
        following[episodes.last] = 0
        start = mean_of(values[episodes.first])
        correction = weighted_sum(episodes.reward + following - q_values, weights, episodes.time)
        return Estimate(start.value + correction.value, start.influence + correction.influence)


def _own_return(episodes: Episodes) -> State:
    mean, sizes = mean_of(episodes.returns), episodes.by_person(np.ones(len(episodes.first)))
    own = Figures(mean.value)
    if episodes.people > 1:
        half_width = margin(episodes.by_person(mean.influence), effective_count(sizes))
        own = Figures.around(mean.value, half_width)
    return {
        "logged_return": own.estimate,
        "logged_low": own.low,
        "logged_high": own.high,
        "episodes": len(episodes.first),
        "people": episodes.people,
    }


def _unlike(overlap: float) -> str:
    return f"the log has nothing like {1 - overlap:.0%} of what the agent would do"


def _too_few(people: float, needed: int) -> str:
    return f"the effective sample is {int(people)} of the {needed} people that it needs"


def _against_weights(final: Array, people: float) -> str | None:
    """Say why episodes' importance weights cannot be used, if they cannot."""
    if people < LEAST_WEIGHTED_PEOPLE:
        return _too_few(people, LEAST_WEIGHTED_PEOPLE)
    # Under the right propensities their mean is 1, unless the agent does what the log never does.
    if abs(np.log(final.mean())) > 0.1 + 3 / np.sqrt(people):
        return f"the weights' mean is {final.mean():.3g}, where right propensities would give 1"
    return None
