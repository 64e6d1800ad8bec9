"""Fits the gap to real steps. Held-out ones choose its features, what it moves, and how far."""

from typing import NamedTuple

import numpy as np

from trl_unlearn.alignment.gap import Gap, reward_features
from trl_unlearn.alignment.source_model import LARGEST_GAP, Comparison, SourceModel
from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.robust import HUBER, held_out_predictions, huber_fit, shrinkage

# A gap under this share of a usual step is none.
NEGLIGIBLE = 0.005
# The share of the held-out error that a fit must remove, by whether the simulator was asked. A
# learned model has errors of its own, which a fit would take for a gap and add to the source.
LEAST_GAIN = {True: 0.15, False: 0.5}
# With a learned model, a gap must also be this many times that model's own error.
OVER_OWN_ERROR = 2.0
# A learned model moves nothing unless this many real rows, or this share, are like the source's.
LEAST_ROWS, LEAST_FAMILIAR = 32, 0.25
# More features must leave at most this share of the error that fewer do.
WORTH_MORE = 0.85
# A fit that leaves under this share of the error needs no penalty.
NEARLY_EXACT = 0.1


class Output(NamedTuple):
    """The fit for one entry, or for the reward, on the first few of its `features`.

    The `coefficients` are empty if it is not moved. They are yet to be scaled by `shrinkage`.
    `before` and `after` are the held-out errors, and `floor` is the source's on its own steps.
    `left` is the mean absolute held-out residual.
    """

    features: Array
    targets: Array
    coefficients: Array
    shrinkage: float
    before: float
    after: float
    floor: float
    left: float


class Fit(NamedTuple):
    """Each entry's fit, and last the reward's."""

    outputs: list[Output]
    follows: bool

    def gap(self, coefficients: list[Array] | None = None) -> Gap:
        """Return the gap with each output's own coefficients, or with these in their place."""
        chosen = coefficients or [each.shrinkage * each.coefficients for each in self.outputs]
        *inputs, reward = (
            np.pad(own, (0, each.features.shape[1] - len(own)))
            for own, each in zip(chosen, self.outputs, strict=True)
        )
        gap = Gap(np.column_stack(inputs), reward, self.follows)
        return gap._replace(follows=self.follows and bool(gap.inputs.any()))

    def metrics(self, source: SourceModel) -> dict[str, float]:
        """Return each output's held-out gap before and after the move, in the user's units."""
        names = [*(f"input_{at}" for at in range(len(self.outputs) - 1)), "reward"]
        shown = [*source.scales.is_movable, True]
        return {
            f"gap_{when}/{name}": float(getattr(output, when) * unit)
            for name, output, unit, is_shown in zip(
                names, self.outputs, source.scales.units, shown, strict=True
            )
            for when in ("before", "after") * bool(is_shown)
        }


def familiar_rows(source: SourceModel, real: Comparison) -> Array:
    """Mark the rows for which the source's answer can be trusted, or all if those are too few."""
    is_familiar = source.is_familiar(real.features)
    return is_familiar if is_familiar.sum() >= LEAST_ROWS else np.ones_like(is_familiar)


def error_of(residuals: Array, targets: Array) -> float:
    """Return the mean absolute residual, in which no one row counts for more than a usual gap."""
    return float(np.minimum(np.abs(residuals), HUBER * np.abs(targets).mean()).mean())


def _fit_output(
    features: Array, targets: Array, levels: list[int], split: int, own: Array, asks: bool
) -> Output:
    before, floor = error_of(targets, targets), error_of(own, targets)
    size = float(np.abs(targets).mean())
    best = unmoved = Output(features, targets, np.zeros(0), 0.0, before, before, floor, size)
    if (
        size < NEGLIGIBLE
        or not 0 < split < len(targets)
        or (not asks and before < OVER_OWN_ERROR * floor)
    ):
        return unmoved
    for count in levels:
        predictions = held_out_predictions(features[:, :count], targets, split)
        factor = shrinkage(predictions, targets)
        residuals = targets - factor * predictions
        if (after := error_of(residuals, targets)) < WORTH_MORE * best.after:
            left = float(np.abs(residuals).mean())
            best = Output(features, targets, np.zeros(count), factor, before, after, floor, left)
    if best.after > (1 - LEAST_GAIN[asks]) * before:
        return unmoved
    return best._replace(coefficients=huber_fit(features[:, : len(best.coefficients)], targets))


def _unexplained(real: Array, paid: Array) -> float:
    """Return the mean error of `paid` as the real reward, at any scale and offset."""
    ours, theirs = real - real.mean(), paid - paid.mean()
    lined = ours - theirs * (ours @ theirs) / (theirs @ theirs + 1e-30)
    as_it_is = float(np.abs(real - paid).mean())
    return as_it_is if as_it_is < NEGLIGIBLE else min(as_it_is, float(np.abs(lined).mean()))


def _unshrunk(reward: Output) -> Output:
    """Undo the penalty's pull on a nearly exact fit, which would swamp a much smaller reward."""
    if not reward.coefficients.size or reward.after > NEARLY_EXACT * reward.before:
        return reward
    features = reward.features[:, : len(reward.coefficients)]
    targets, coefficients = reward.targets, reward.coefficients
    coefficients = coefficients + huber_fit(features, targets - features @ coefficients)
    residuals = targets - features @ coefficients
    errors = error_of(residuals, targets), reward.floor, float(np.abs(residuals).mean())
    return Output(reward.features, targets, coefficients, 1.0, reward.before, *errors)


def fit_gap(source: SourceModel, real: Comparison, split: int) -> Fit:
    """Fit each output. The rows before `split` are held out from the rest, and the reverse."""
    features, levels, own = np.asfortranarray(real.features), source.levels, source.own_errors.T
    # Far from the source's own steps, a learned model's error would pass for a gap.
    levels = levels if source.is_familiar(features).mean() > LEAST_FAMILIAR else []
    outputs = [
        _fit_output(features, gaps, levels * int(is_movable), split, errors, source.asks)
        for gaps, errors, is_movable in zip(
            real.gaps.T, own, source.scales.is_movable, strict=False
        )
    ]
    plain, followed = (_unexplained(real.reward, each) for each in (real.answered, real.followed))
    follows = not source.asks or bool(followed < WORTH_MORE * plain)
    paid = real.followed if follows else real.answered
    # What follows a state may be a learned model's guess, and an answer may have noise.
    is_sure = source.repeats_rewards and not follows
    left = real.reward - paid
    # Rewards may be in other units, and rare.
    largest = LARGEST_GAP * max(1, np.median(np.append(abs(left[abs(left) > NEGLIGIBLE]), 0)))
    reward = _fit_output(
        np.asfortranarray(reward_features(source, features, paid)),
        left.clip(-largest, largest),
        [1 + count for count in levels],
        split,
        own[-1],
        is_sure,
    )
    return Fit([*outputs, _unshrunk(reward)], follows)
