"""Trains every weight of a reward model, by DP-SGD or by plain gradients."""

import zlib
from functools import cached_property

import numpy as np
import torch

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.seeding import derive_seed, generator
from trl_unlearn.core.state import State, load_moments, moments_of
from trl_unlearn.privacy.distributed import ProcessGroup
from trl_unlearn.privacy.labels import Labels
from trl_unlearn.privacy.mechanisms import set_noisy_gradients
from trl_unlearn.privacy.pair_gradients import Comparisons, passes
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.privacy.units import PrivacyUnits


class DenseEstimator:
    """Takes an optimiser's steps, at a rate that falls to zero and so averages the noise away."""

    def __init__(
        self,
        plan: Plan,
        comparisons: Comparisons,
        labels: Labels,
        units: PrivacyUnits,
        optimiser: torch.optim.Optimizer,
        seed: int,
        secret: np.random.Generator,
        group: ProcessGroup | None = None,
    ) -> None:
        self._plan, self._comparisons, self._labels, self._units = plan, comparisons, labels, units
        self._lr, self._seed, self._secret = optimiser.defaults["lr"], seed, secret
        self._optimiser, self._group = optimiser, group

    def update(self, step: int) -> float | None:
        self._optimiser.zero_grad()
        loss = None
        if self._plan.mechanism == "dp_sgd":
            self._noisy_gradient()
        else:
            loss = self._gradient(step)
        for group in self._optimiser.param_groups:
            group["lr"] = self._lr * (1 - step / self._plan.steps)
        self._optimiser.step()
        return loss

    def _noisy_gradient(self) -> None:
        """Set the gradients from a Poisson batch. An empty one gives a step of noise alone."""
        rows = self._units.sample(self._plan.sample_rate, self._secret)
        if self._group:
            self._group.send(np.r_[self._signature, rows])
        weights, total = self._comparisons.weights, self._clipped_sum(rows)
        std = self._plan.noise * self._plan.clip
        set_noisy_gradients(weights, total, std, self._plan.expected_batch, self._secret)

    def helps_with(self, order: Array) -> bool:
        if is_ours := bool(order[0] == self._signature):
            self._clipped_sum(order[1:])
        return is_ours

    @cached_property
    def _signature(self) -> int:
        """A hash of the seed, owners and clip, which all processes must share to be private."""
        owners = zlib.crc32(self._units.owners.tobytes())
        return derive_seed(self._seed, owners, repr(self._plan.clip))

    def _clipped_sum(self, rows: Array) -> torch.Tensor:
        if group := self._group:
            group.broadcast_weights(self._comparisons.weights)
            rows = group.share(rows, self._units.owners)
        total = self._comparisons.sum_of_clipped(rows, self._labels, self._units, self._plan.clip)
        if group:
            group.all_reduce(total)
        return total

    def _gradient(self, step: int) -> float | None:
        rows = self._units.sample(self._plan.sample_rate, generator(self._seed, "batch", step))
        losses = []
        for part in passes(rows, self._comparisons.pairs_per_pass):
            margins = self._comparisons.margins(part, self._labels.signs[part])
            loss = self._labels.loss_on(part)(margins).sum()
            (loss / self._plan.expected_batch).backward()
            losses.append(loss.detach())
        return float(torch.stack(losses).sum().cpu()) / len(rows) if losses else None

    def state(self) -> State:
        return moments_of(self._optimiser)

    def load_state(self, state: State) -> None:
        load_moments(self._optimiser, state)
