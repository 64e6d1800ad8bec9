"""Fits the gap with differential privacy for each person, by clipped and noised descent."""

from dataclasses import dataclass, field

import numpy as np
import torch

from trl_unlearn.alignment.fitting import LEAST_GAIN, NEGLIGIBLE, OVER_OWN_ERROR, WORTH_MORE
from trl_unlearn.alignment.gap import Gap, reward_features
from trl_unlearn.alignment.source_model import Comparison, SourceModel
from trl_unlearn.core.interfaces import Array
from trl_unlearn.privacy.mechanisms import clipped_sum
from trl_unlearn.privacy.plan import Plan

# A residual counts in full up to a width that shrinks at each step, in the source's usual change.
# So the fit finds a gap of any size, and its noise shrinks as it does.
WIDTHS = np.geomspace(1, 0.02, 38)
STEP_SIZE = 0.7
# Where people's rows say nothing, early noise would stay for good. This decay, on coefficients up
# to the size beside it, wears it away.
DECAY, DECAYED = 0.5, 0.2
# The steps, and the votes on whether rewards follow and on what is moved.
RELEASES = len(WIDTHS) + 2
# A reward in other units may be too far for the descent. Half way there is worse than the source's
# own, so its fit may leave only this share of a row's gap.
REWARD_LEFT = 0.2
# A reward, or an input, that is off by this many usual rewards or changes is another task's.
FAR = 1.0
# A vote must pass by this many standard deviations of its noise.
SURE = 2.0


@dataclass
class Releases:
    """The Gaussian mechanism of a `plan`, through which alone people reach a private gap."""

    plan: Plan
    secret: np.random.Generator
    made: list[Array] = field(default_factory=list)

    @property
    def spread(self) -> float:
        return self.plan.noise * self.plan.clip / self.plan.units

    def mean(self, by_person: Array) -> Array:
        """Release the mean of a row for each person, each clipped to the plan's norm."""
        assert len(self.made) < self.plan.steps
        total = clipped_sum(torch.from_numpy(by_person), self.plan.clip).numpy()
        self.made.append(total / self.plan.units + self.secret.normal(0, self.spread, len(total)))
        return self.made[-1]


@dataclass(frozen=True)
class PrivateFit:
    """Regressions on people's rows, which stand together. `counts` has each person's number."""

    releases: Releases
    counts: Array

    def _by_person(self, rows: Array) -> Array:
        sums = np.add.reduceat(rows, self.counts.cumsum() - self.counts) if len(rows) else rows
        return np.asarray(sums / self.counts[:, None])

    def vote(self, is_for: Array) -> Array:
        """Return whether most rows are surely for each column's motion. Each person counts once."""
        leanings = self._by_person(2.0 * is_for - 1) / np.sqrt(is_for.shape[1])
        return self.releases.mean(self.releases.plan.clip * leanings) > SURE * self.releases.spread

    def descend(self, designs: list[Array], targets: Array) -> list[Array]:
        """Fit each column of `targets` on its own design, under Huber's loss of a falling width."""
        coefficients = [np.zeros(each.shape[1]) for each in designs]
        for width in WIDTHS:
            pulls = [
                self._by_person(design * ((wanted - design @ own) / width).clip(-1, 1)[:, None])
                for design, wanted, own in zip(designs, targets.T, coefficients, strict=True)
            ]
            step = STEP_SIZE * width * self.releases.mean(np.hstack(pulls))
            for own in coefficients:
                own += step[: len(own)] - DECAY * width * own.clip(-DECAYED, DECAYED)
                step = step[len(own) :]
        return coefficients


def private_gap(
    source: SourceModel, real: Comparison, owners: Array, releases: Releases
) -> tuple[Gap, bool]:
    """Fit the gap, and keep each output that a vote finds the fit to improve.

    Also returns whether most rows are far from the source's in an output that the fit has missed.
    """
    is_kept = source.is_familiar(real.features)
    real, counts = real.at(is_kept), np.bincount(owners[is_kept])
    fit, movable = PrivateFit(releases, counts[counts > 0]), source.scales.is_movable

    plain, followed = (np.abs(real.reward - each) for each in (real.answered, real.followed))
    stays = fit.vote((plain <= WORTH_MORE * followed)[:, None])[0]
    follows = not (stays and source.asks)
    paid = real.followed if follows else real.answered
    designs = [real.features] * int(movable.sum()) + [reward_features(source, real.features, paid)]
    targets = np.column_stack([real.gaps[:, movable], real.reward - paid])
    coefficients = fit.descend(designs, targets)

    is_sure = [source.asks] * int(movable.sum()) + [source.repeats_rewards and not follows]
    own_error = np.median(source.own_errors, 0)[[*movable, True]]
    least = np.maximum(OVER_OWN_ERROR * own_error * ~np.array(is_sure), NEGLIGIBLE)
    kept = np.append(np.full(movable.sum(), 1 - LEAST_GAIN[source.asks]), REWARD_LEFT)
    sizes, left = (
        abs(targets),
        abs(targets - np.column_stack([*map(np.matmul, designs, coefficients)])),
    )
    is_better, far = (sizes > least) & (left < kept * sizes), np.maximum(FAR, least)
    # A better input may still be far off. A better reward has to be nearly right.
    is_missed = (sizes > far) & (left > far)
    is_missed[:, -1] = (sizes[:, -1] > far[-1]) & ~is_better[:, -1]
    *is_moved, misses = fit.vote(np.column_stack([is_better, is_missed.any(1)]))

    *chosen, reward = map(np.where, is_moved, coefficients, np.zeros(len(is_moved)))
    inputs = np.zeros((real.features.shape[1], len(movable)))
    inputs[:, movable] = np.reshape(chosen, (-1, len(inputs))).T
    return Gap(inputs, reward, follows and bool(inputs.any())), bool(misses)
