"""Rounds a fitted gap to a randomly placed grid, so that one person seldom changes it."""

import math
from typing import NamedTuple

import numpy as np

from trl_unlearn.alignment.fitting import Fit, Output
from trl_unlearn.alignment.gap import Gap
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.seeding import generator
from trl_unlearn.ops.grids import ladder_step, rounded, rounding_error
from trl_unlearn.ops.robust import influences

# A policy hangs on small differences in reward, so that is rounded this much more finely. A
# constant reward counts as varying by this share of the source's usual one.
REWARD_CARE, LEAST_SPREAD = 0.25, 0.1


class Sensitive(NamedTuple):
    """One output's coefficients, and how far they would move without each person."""

    coefficients: Array
    moves: Array

    @classmethod
    def of(cls, output: Output, owners: Array, people: int) -> "Sensitive":
        features = output.features[:, : len(output.coefficients)]
        if not features.size:
            return cls(output.coefficients, np.zeros((people, 0)))
        residuals = output.targets - features @ output.coefficients
        moves = influences(features, residuals, owners, people)
        return cls(output.shrinkage * output.coefficients, output.shrinkage * moves)


class Rounded(NamedTuple):
    """A rounded gap, and to first order whether leaving out each person would change it."""

    gap: Gap
    is_decisive: Array


def _grid_step(outputs: list[Sensitive], share: float, allowed: float) -> float:
    """Return the step at which a `share` of the people cross a line, if its error is `allowed`."""
    pull = sum(np.abs(each.moves).sum(1).mean() for each in outputs)
    coarsest = allowed / rounding_error(1, sum(len(each.coefficients) for each in outputs))
    # With no residuals at all, the grid must still be coarser than the arithmetic's own rounding.
    return float(min(max(pull / share, coarsest / 256), coarsest))


def _steps(outputs: list[Sensitive], share: float, allowed: float, phase: float) -> list[float]:
    """Return one step for outputs in like units. It is infinite for those that it would drown."""
    sizes = [float(np.linalg.norm(each.coefficients)) for each in outputs]
    kept = sorted(np.flatnonzero(sizes).tolist(), key=sizes.__getitem__)
    while kept:
        step = ladder_step(_grid_step([outputs[at] for at in kept], share, allowed), phase)
        if sizes[kept[0]] >= rounding_error(step, len(outputs[kept[0]].coefficients)):
            return [step if at in kept else math.inf for at in range(len(outputs))]
        del kept[0]
    return [math.inf] * len(outputs)


def _reward_size(reward: Output) -> float:
    """Return what a reward's rounding is measured against: the real reward's spread.

    The size of the reward's gap would not do, since an offset can make it as large as it likes.
    """
    real = reward.targets + reward.features[:, 0]  # The real reward, less the source's mean.
    return REWARD_CARE * (spread if (spread := float(real.std())) > 1e-6 else LEAST_SPREAD)


def round_gap(fit: Fit, outputs: list[Sensitive], share: float, error: float, seed: int) -> Rounded:
    """Round the inputs' coefficients on one grid, and the reward's on another.

    The seed alone places the grids. Their steps come from the data, but only as one of a ladder.
    """
    if not error:
        return Rounded(fit.gap(), np.ones(len(outputs[0].moves), bool))
    *inputs, reward = outputs
    if any(each.coefficients.any() for each in inputs) and reward.coefficients.any():
        share /= 2
    phase = generator(seed, "ladder").random()
    size = float(np.linalg.norm(np.concatenate([each.coefficients for each in inputs])))
    steps = _steps(inputs, share, error * size, phase)
    steps += _steps([reward], share, error * _reward_size(fit.outputs[-1]), phase)
    chosen, is_decisive = [], np.zeros(len(reward.moves), bool)
    for at, ((own, moves), step) in enumerate(zip(outputs, steps, strict=True)):
        offsets = generator(seed, "grid", at).random(len(own))
        chosen.append(own[:0] if step == math.inf else rounded(own, step, offsets))
        if step < math.inf:
            is_decisive |= (rounded(own + moves, step, offsets) != chosen[-1]).any(1)
    return Rounded(fit.gap(chosen), is_decisive)
