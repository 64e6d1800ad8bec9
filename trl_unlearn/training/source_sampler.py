"""Samples a source's rows, and corrects them for the difference from the target's dynamics."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.alignment.aligner import Aligner
from trl_unlearn.core.interfaces import Array, DensityRatio, Rows, Stateful
from trl_unlearn.core.records import Batch, Steps, Weighted
from trl_unlearn.ops.ratios import effective_share
from trl_unlearn.ops.schedules import has_grown
from trl_unlearn.rollout.averages import Averages
from trl_unlearn.training.experience import OnlineExperience, rows_of

logger = logging.getLogger(__name__)

OVERLAP_GROWTH = 1.5
# A warning needs this many target steps behind it.
LEAST_STEPS, MOST_UNLIKE, LEAST_MEAN_RATIO = 200, 0.15, 0.3
ROWS_PER_PASS = 2**13


def source_name(number: int) -> str:
    """Return the key under which a checkpoint holds this source."""
    return f"source_{number}" if number else "source"


@dataclass(frozen=True)
class Reweighting:
    """A density ratio that weighs each row or, with a `penalty`, adds its log to the reward."""

    ratio: DensityRatio
    overlap: Callable[[Steps, Steps], float]
    clip: float
    penalty: float | None


class SourceSampler:
    """Gives a learner one source's weighted rows, and warns if they overlap the target's poorly.

    `key` names it in messages. `has_rows` is 1 or 0 for each member, where some have none.
    The rows of a source with an `aligner` are drawn by `Aligning` instead.
    """

    def __init__(
        self,
        number: int,
        key: str,
        experience: OnlineExperience | Rows,
        members: int,
        reweighting: Reweighting | None,
        has_rows: Tensor | None,
        aligner: Aligner | None = None,
    ) -> None:
        self.aligner = aligner
        self.experience, self.rows = experience, rows_of(experience)
        self._number, self.key, self._members = number, key, members
        self._reweighting, self._has_rows, self._has_warned = reweighting, has_rows, False
        self._now, self._last_unlike = 0, 0.0

    def parts(self) -> dict[str, Stateful]:
        name = source_name(self._number)
        parts: dict[str, Stateful] = {f"{name}_replay": self.rows}
        if isinstance(self.experience, OnlineExperience):
            parts[name] = self.experience.collector
        return parts | ({f"{name}_ratio": self._reweighting.ratio} if self._reweighting else {})

    def review(self, target: Rows, before: int, now: int, averages: Averages) -> None:
        """Bring the ratio up to date with the steps from `before` to `now`."""
        if self._reweighting is None:
            return
        self._now = now
        self._reweighting.ratio.learn(target, self.rows, before, now)
        if has_grown(before, now, OVERLAP_GROWTH):
            self._measure_overlap(self._reweighting, target, averages)

    def _measure_overlap(self, reweighting: Reweighting, target: Rows, averages: Averages) -> None:
        unlike = 0.0
        for member in range(self._members):
            share = reweighting.overlap(target.held(member), self.rows.held(member))
            averages.add(member, self._tag("overlap"), share)
            unlike += (1 - share) / self._members
        # Twice running, since a source that is still being explored soon catches up.
        if min(unlike, self._last_unlike) > MOST_UNLIKE:
            self._warn(f"{unlike:.0%} of the target's steps are unlike any of its own")
        self._last_unlike = unlike

    def sample(self, rows: int, averages: Averages, reward_scale: Tensor | float = 1.0) -> Weighted:
        """Draw rows. A penalty is in units of `reward_scale`, since a log ratio has none."""
        batch, weight = self.rows.sample(rows), None
        if (reweighting := self._reweighting) is not None:
            weight = reweighting.ratio(batch).clamp(0, reweighting.clip)
            self._measure(weight.cpu().numpy(), averages)
            if reweighting.penalty is not None:
                # One member at a time: the last few entries of a pass are rounded another way.
                logs = torch.stack([own.clamp(min=1 / reweighting.clip).log() for own in weight])
                bonus = reweighting.penalty * logs * reward_scale
                batch, weight = batch._replace(reward=batch.reward + bonus), None
        if self._has_rows is not None:
            weight = self._has_rows.expand_as(batch.reward) * (1 if weight is None else weight)
        return Weighted(batch, weight)

    def held(self, averages: Averages) -> list[tuple[Steps, Array]]:
        """Return every member's rows, of which each has as many, with their weights."""
        held = [self.rows.held(member) for member in range(self._members)]
        weights = np.ones((len(held), len(held[0].action)))
        if (reweighting := self._reweighting) is not None:
            for start in range(0, weights.shape[1], ROWS_PER_PASS):
                some = slice(start, start + ROWS_PER_PASS)
                batch = Batch.of_members([steps.at(some) for steps in held])
                weights[:, some] = reweighting.ratio(batch).clamp(0, reweighting.clip).numpy()
            self._measure(weights, averages)
        return list(zip(held, weights, strict=True))

    def _measure(self, weights: Array, averages: Averages) -> None:
        for member, own in enumerate(weights.astype(float)):
            averages.add(member, self._tag("effective_sample_size"), float(effective_share(own)))
            averages.add(member, self._tag("mean_ratio"), mean := float(own.mean()))
            if mean < LEAST_MEAN_RATIO and len(own) >= 32:
                self._warn(f"the ratio's mean over its steps is {mean:.2f}, and should be 1")

    def _tag(self, name: str) -> str:
        return f"transfer/{name}/source_{self._number}"

    def _warn(self, finding: str) -> None:
        if self._now >= LEAST_STEPS and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s overlaps the target poorly: %s. No ratio makes up for steps that a source "
                "never takes: make it explore more or be more random, or leave the difference to "
                "the correction with transfer.mode=rwt transfer.density_ratio.method=one",
                self.key,
                finding,
            )
