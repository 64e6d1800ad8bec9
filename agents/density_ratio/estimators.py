"""Density ratios that need no network: from known models, from counts, and from a kernel."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import Array, Rows
from trl_unlearn.core.records import Batch, Steps
from trl_unlearn.core.state import State, as_arrays, as_tensors
from trl_unlearn.ops import ratios
from trl_unlearn.ops.planning import Mdp
from trl_unlearn.ops.rows import distinct, find, thinned
from trl_unlearn.ops.schedules import has_grown

# An estimate is made again whenever the steps have grown by this factor.
REFIT_GROWTH = 1.15
# For each group of actions. They bound the search for neighbours.
MOST_TARGET_ROWS, MOST_SOURCE_ROWS = 2_000, 8_000
LEAST_SOURCE_ROWS = 20


class RatioEstimator(Protocol):
    """Estimates p_target(s' | s, a) / p_source(s' | s, a), from the arrays that `fit` returns."""

    def fit(self, target: Steps, source: Steps) -> State: ...

    def ratio(self, fitted: State, steps: Steps) -> Array: ...


class Refitted:
    """Refits an estimator for each member as its rows grow. Before the first fit the ratio is 1.

    It reads `size` entries of each observation, and so no appended action mask.
    """

    def __init__(self, estimator: RatioEstimator, members: int, size: int | None = None) -> None:
        self._size = size
        self._estimator, self._fitted = estimator, [State() for _ in range(members)]

    def learn(self, target: Rows, source: Rows, before: int, now: int) -> None:
        if has_grown(before, now, REFIT_GROWTH):
            for member in range(len(self._fitted)):
                held = (rows.held(member).without_masks(self._size) for rows in (target, source))
                self._fitted[member] = self._estimator.fit(*held)

    def __call__(self, rows: Batch) -> Tensor:
        found = [
            self._estimator.ratio(fitted, steps.without_masks(self._size))
            for fitted, steps in zip(self._fitted, rows.by_member(), strict=True)
        ]
        return torch.from_numpy(np.array(found, np.float32)).to(rows.reward.device)

    def member_state(self, member: int) -> State:
        return as_tensors(self._fitted[member])

    def load_member_state(self, member: int, state: State) -> None:
        self._fitted[member] = as_arrays(state)


class Known:
    """The exact ratio, from both tasks' transition tables."""

    def __init__(self, target: Mdp, source: Mdp, codec: ObservationCodec) -> None:
        self._models, self._numbers = (target, source), codec.state_numbers

    def fit(self, target: Steps, source: Steps) -> State:
        return {}

    def ratio(self, fitted: State, steps: Steps) -> Array:
        left, reached = self._numbers(steps.observation), self._numbers(steps.next_observation)
        ours, theirs = (model.chance(left, steps.action, reached) for model in self._models)
        return np.asarray(ours / np.where(theirs > 0, theirs, np.inf))


class Counts:
    """The ratio from counts, for discrete states. Each state and action is estimated alone."""

    def __init__(self, prior: float) -> None:
        self._prior = prior

    def fit(self, target: Steps, source: Steps) -> State:
        fitted = {}
        for name, columns in (("choices", _choices), ("outcomes", _outcomes)):
            known, which = distinct(columns(target))
            counted = (which, find(known, columns(source)))
            # The last place is that of all which the target has not had.
            ours, theirs = (np.bincount(each, minlength=len(known) + 1) for each in counted)
            fitted[name] = {"known": known, "target": ours, "source": theirs}
        return fitted

    def ratio(self, fitted: State, steps: Steps) -> Array:
        if not fitted:
            return np.ones(len(steps.action))
        choices, outcomes = fitted["choices"], fitted["outcomes"]
        choice = find(choices["known"], _choices(steps))
        outcome = find(outcomes["known"], _outcomes(steps))
        # The row that is asked about may have come since the counting.
        chance = outcomes["source"][outcome].clip(1) / choices["source"][choice].clip(1)
        visits = choices["target"][choice]
        return ratios.count_ratio(outcomes["target"][outcome], chance, visits, self._prior)


def _choices(steps: Steps) -> Array:
    return np.column_stack([steps.observation, steps.action]).astype(np.float32)


def _outcomes(steps: Steps) -> Array:
    return np.column_stack([_choices(steps), steps.next_observation]).astype(np.float32)


class Kernel:
    """The ratio by least-squares importance fitting with a kernel.

    Each discrete action has a fit of its own. Continuous ones share a fit, as part of its state.
    """

    def __init__(self, codec: ObservationCodec, prior: float, standardise: bool = True) -> None:
        self._codec, self._prior, self._standardise = codec, prior, standardise

    def fit(self, target: Steps, source: Steps) -> State:
        by_group = _by_group(target, source, self._codec, self._standardise)
        return {
            str(group): {
                "units": units._asdict(),
                "ratio": ratios.fit_kernel_ratio(ours, theirs, self._prior)._asdict(),
            }
            for group, units, ours, theirs in by_group
        }

    def ratio(self, fitted: State, steps: Steps) -> Array:
        found = np.ones(len(steps.action))
        for group, own in fitted.items():
            rows = _groups(steps) == int(group)
            points = ratios.StateUnits(**own["units"])(*_ends(steps.at(rows)))
            found[rows] = ratios.KernelRatio(**own["ratio"])(*points)
        return found


def _groups(steps: Steps) -> Array:
    return steps.action if steps.action.ndim == 1 else np.zeros(len(steps.action), int)


def _ends(steps: Steps) -> tuple[Array, Array]:
    """Return the state before and after. A continuous action is a part of it that never moves."""
    before, after = steps.observation, steps.next_observation
    if steps.action.ndim == 1:
        return before, after
    return np.hstack([before, steps.action]), np.hstack([after, steps.action])


def _by_group(
    target: Steps, source: Steps, codec: ObservationCodec, standardise: bool = True
) -> Iterator[tuple[int, ratios.StateUnits, tuple[Array, Array], tuple[Array, Array]]]:
    """Yield the states and outcomes in both tasks, for each group of actions that both took."""

    def some(steps: Steps, group: int, most: int) -> tuple[Array, Array]:
        rows = np.flatnonzero(_groups(steps) == group)
        return _ends(steps.at(rows[thinned(len(rows), most)]))

    for group in np.unique(_groups(target)).tolist():
        theirs = some(source, group, MOST_SOURCE_ROWS)
        if len(theirs[0]) >= LEAST_SOURCE_ROWS:
            ours = some(target, group, MOST_TARGET_ROWS)
            is_category = np.pad(codec.is_category, (0, ours[0].shape[1] - codec.size))
            has_units = ~is_category & standardise
            units = ratios.StateUnits.fit(*theirs, np.vstack(ours), is_category, has_units)
            yield group, units, units(*ours), units(*theirs)


def overlap_in(codec: ObservationCodec) -> Callable[[Steps, Steps], float]:
    """Return a function for the share of the target's steps that are like some source step."""

    def overlap(target: Steps, source: Steps) -> float:
        target, source = target.without_masks(codec.size), source.without_masks(codec.size)
        tested = target.at(thinned(len(target.action), MOST_TARGET_ROWS))
        reached = sum(
            int(ratios.within_reach(np.hstack(ours), np.hstack(theirs)).sum())
            for _, _, ours, theirs in _by_group(tested, source, codec)
        )
        return reached / len(tested.action)

    return overlap
