"""When an agent learns, and from which rows: by gradient steps, or by planning afresh."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from trl_unlearn.agents.nn.units import Units
from trl_unlearn.core.errors import RunError
from trl_unlearn.core.interfaces import Learner, Planner, Rows
from trl_unlearn.core.records import Batch, Weighted
from trl_unlearn.ops.schedules import has_grown, next_multiple, update_phases_by
from trl_unlearn.rollout.averages import Averages
from trl_unlearn.training.aligning import Aligning
from trl_unlearn.training.clock import Clock
from trl_unlearn.training.experience import OnlineExperience, rows_of
from trl_unlearn.training.guard import Guard
from trl_unlearn.training.rescaling import is_refit_due, refit
from trl_unlearn.training.source_sampler import SourceSampler

# A plan reads every row, so plans come further apart as the rows grow.
REPLAN_GROWTH = 1.05
# The `target_every` of an algorithm that keeps its own targets up to date.
NEVER = 2**62


@dataclass(frozen=True)
class DataSources:
    """The target's experience, the sources' samplers, and the members' `names` for messages."""

    names: Sequence[str]
    experience: OnlineExperience | Rows
    samplers: Sequence[SourceSampler] = ()
    guard: Guard | None = None
    aligning: Aligning | None = None
    clock: Clock = field(default_factory=Clock)

    @property
    def target(self) -> Rows:
        return rows_of(self.experience)

    def review(self, before: int, now: int, averages: Averages) -> None:
        """Update the density ratios and the guard from steps that are not yet learned from."""
        for sampler in self.samplers:
            sampler.review(self.target, before, now, averages)
        if self.guard:
            self.guard.reweigh(self.target, before, now, averages)

    def sample(
        self, rows: int, averages: Averages, reward_scale: torch.Tensor | float
    ) -> tuple[Batch, list[Weighted]]:
        """Draw the target's rows and each source's. Aligned rows stand in for the target's."""
        if self.aligning:
            return self.aligning.mixed(self.target.sample(rows)), []
        sources = [sampler.sample(rows, averages, reward_scale) for sampler in self.samplers]
        return self.target.sample(rows), sources


@dataclass(frozen=True)
class UpdateSchedule:
    """When an off-policy algorithm takes gradient steps, and on what rows.

    After `warmup` environment steps it takes `updates` gradient steps every `train_every`, and
    syncs its target network every `target_every`. Rows are sampled in passes, to bound memory.
    If rows arrive only after the steps in `arrivals`, the units are fitted only then.
    """

    warmup: int
    train_every: int
    target_every: int
    updates: int
    updates_per_pass: int
    batch_size: int
    buffer_size: int
    n_step: int
    arrivals: Sequence[int] | None = None

    def needs_refit(self, before: int, now: int) -> bool:
        if self.arrivals is None:
            return is_refit_due(before, now)
        return any(before <= step < now for step in self.arrivals)

    def updates_by(self, step: int) -> int:
        return update_phases_by(step, self.train_every, self.warmup) * self.updates


@dataclass(frozen=True)
class GradientSteps:
    """The update phase of a learner that takes gradient steps on sampled rows.

    It fits the network's `units`, if it has any. With `has_start`, the network is pretrained.
    """

    learner: Learner
    data_sources: DataSources
    schedule: UpdateSchedule
    units: Units | None = None
    has_start: bool = False

    @property
    def every(self) -> int:
        return self.schedule.train_every

    def is_trained(self, step: int) -> bool:
        return self.has_start or self.schedule.updates_by(step) > 0

    def learn(self, step: int, averages: Averages) -> None:
        schedule, before = self.schedule, step - self.every
        if step <= schedule.warmup:
            return
        data_sources, last_phase = self.data_sources, before if before > schedule.warmup else 0
        seen, now = map(data_sources.clock.step_at, (last_phase, step))
        aligning, target = data_sources.aligning, data_sources.target
        restarted = aligning.review(target, seen, now, averages) if aligning else []
        if self.units:
            is_due = schedule.needs_refit(last_phase, step)
            data = [target, *(sampler.rows for sampler in data_sources.samplers)]
            for member in range(len(data_sources.names)) if is_due else restarted:
                refit(self.units, member, data, self.has_start)
        if now > seen:
            data_sources.review(seen, now, averages)
        # Weights change only here, so a sync that fell due since the last can wait.
        if next_multiple(before, schedule.target_every) <= step:
            self.learner.sync_target_network()
        for done in range(0, schedule.updates, schedule.updates_per_pass):
            self._update(min(schedule.updates_per_pass, schedule.updates - done), step, averages)

    def _update(self, updates: int, step: int, averages: Averages) -> None:
        data_sources, rows = self.data_sources, updates * self.schedule.batch_size
        reward_scale = self.units.reward_scale if self.units else 1.0
        measured = self.learner.update(*data_sources.sample(rows, averages, reward_scale), updates)
        # One transfer from the device for the whole pass.
        totals = torch.stack(list(measured.values())).cpu().numpy().sum(-1, dtype=float)
        for tag, by_member in zip(measured, totals.tolist(), strict=True):
            for member, total in enumerate(by_member):
                if not np.isfinite(total):
                    raise RunError(
                        f"at step {step}, {tag} of {data_sources.names[member]} is not finite "
                        f"({total}); a lower lr may help"
                    )
                averages.add(member, tag, total, updates)


@dataclass(frozen=True)
class Replanning:
    """The update phase of a planner, which plans afresh whenever the steps have grown enough.

    A plan also falls due at the `last` multiple of `every`, for the model file.
    """

    learner: Planner
    data_sources: DataSources
    every: int
    last: int

    def is_trained(self, step: int) -> bool:
        return step >= self.every

    def _is_due(self, step: int) -> bool:
        return step == self.last or has_grown(step - self.every, step, REPLAN_GROWTH)

    def learn(self, step: int, averages: Averages) -> None:
        if not self._is_due(step):
            return
        data_sources = self.data_sources
        before = next(filter(self._is_due, range(step - self.every, 0, -self.every)), 0)
        data_sources.review(before, step, averages)
        sources = [sampler.held(averages) for sampler in data_sources.samplers]
        for member in range(len(data_sources.names)):
            own = [by_member[member] for by_member in sources]
            metrics = self.learner.plan(member, data_sources.target.held(member), own)
            for tag, value in metrics.items():
                averages.add(member, tag, value)


# What an online job calls, through `learn`, at each multiple of `every` steps.
UpdatePhase = GradientSteps | Replanning
