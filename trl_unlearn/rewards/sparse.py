"""Estimators of a linear reward with few non-zero weights.

They bound a pair by its features and not by its gradient. That weight does not depend on the label,
so it adds no bias, and the loss's derivative is at most 1.
"""

import math

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.state import State, as_arrays, as_tensors
from trl_unlearn.ops.losses import clipping_factor
from trl_unlearn.privacy.labels import Labels
from trl_unlearn.privacy.mechanisms import (
    as_float64,
    gumbel_top_k,
    keep_largest,
    peel,
    project,
    row_products,
    weighted_sum,
)
from trl_unlearn.privacy.pair_gradients import LinearComparisons, margin_gradients
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.privacy.units import PrivacyUnits


class BoundedGradients:
    """Sums the pairs' gradients so that one unit, or one label, has a bounded effect."""

    def __init__(
        self, comparisons: LinearComparisons, labels: Labels, units: PrivacyUnits, clip: float
    ) -> None:
        self._differences, self._weights = comparisons.differences, comparisons.weights[0].detach()
        self._loss, self._clip = labels.loss_on(slice(None)), clip
        self._shares = as_float64(self._on_device(units.shares))
        largest = torch.maximum(self._differences.amax(1), -self._differences.amin(1))
        self._entry_factors = clipping_factor(as_float64(largest), clip)

    def _on_device(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self._weights.device)

    def _columns(self, entries: Array) -> Tensor:
        return self._differences.index_select(1, self._on_device(entries))

    @property
    def weights(self) -> Array:
        return self._weights.cpu().numpy().astype(float)

    @weights.setter
    def weights(self, values: Array) -> None:
        self._weights.copy_(torch.from_numpy(values))

    def by_margin(self, weights: Array) -> tuple[Tensor, float]:
        """Return each pair's share of d loss / d margin at `weights`, and the mean loss."""
        support = np.flatnonzero(weights)
        values = self._on_device(weights[support].astype(np.float32))
        margins = row_products(self._columns(support), values)
        loss = float(self._loss(margins).mean().cpu())
        return self._shares * margin_gradients(self._loss, margins).nan_to_num(0.0), loss

    def sum_on_all(self, by_pair: Tensor) -> Array:
        """Return the gradient of every weight. One unit moves each entry by `clip` at most."""
        return weighted_sum(by_pair * self._entry_factors, self._differences).cpu().numpy()

    def sum_on(self, entries: Array, by_pair: Tensor) -> tuple[Array, float]:
        """Return the gradient on some entries, and the norm by which one unit can move it."""
        columns, bound = self._columns(entries), self._clip * math.sqrt(len(entries))
        factors = clipping_factor(as_float64(torch.linalg.vector_norm(columns, dim=1)), bound)
        return weighted_sum(by_pair * factors, columns).cpu().numpy(), bound


class Pursuit:
    """Private gradient descent on all the pairs, in which only 2s weights at a time get noise.

    A round keeps the largest s weights, chooses s more by the exponential mechanism, and takes
    steps on those. The model is the largest s. Without noise a round is one step, and this is
    iterative hard thresholding.
    """

    def __init__(
        self,
        plan: Plan,
        gradients: BoundedGradients,
        lr: float,
        radius: float,
        secret: np.random.Generator,
    ) -> None:
        assert plan.sparsity is not None
        self._plan, self._sparsity, self._gradients = plan, plan.sparsity, gradients
        self._noise = plan.noise if plan.mechanism == "pursuit" else 0.0
        self._lr, self._radius, self._secret = lr, radius, secret
        self._weights, self._active = gradients.weights, np.zeros(0, np.int64)

    def update(self, step: int) -> float:
        plan, begins_a_round = self._plan, step % self._plan.period == 0
        if begins_a_round:
            self._weights = self._model()
        by_pair, loss = self._gradients.by_margin(self._weights)
        if begins_a_round:
            self._active = np.union1d(np.flatnonzero(self._weights), self._newcomers(by_pair))

        total, sensitivity = self._gradients.sum_on(self._active, by_pair)
        total = total + self._noise * sensitivity * self._secret.standard_normal(len(total))
        self._weights[self._active] -= self._lr * (1 - step / plan.steps) * total / plan.units
        self._gradients.weights = self._model()
        return loss

    def _model(self) -> Array:
        return project(keep_largest(self._weights, self._sparsity), self._radius)

    def _newcomers(self, by_pair: Tensor) -> Array:
        others = np.flatnonzero(self._weights == 0)
        scores = np.abs(self._gradients.sum_on_all(by_pair))[others]
        scale = self._noise * self._plan.clip * math.sqrt(self._sparsity / self._plan.period)
        return others[gumbel_top_k(scores, self._sparsity, scale, self._secret)]

    def state(self) -> State:
        return as_tensors({"weights": self._weights, "active": self._active})

    def load_state(self, state: State) -> None:
        saved = as_arrays(state)
        self._weights, self._active = saved["weights"], saved["active"]


class DisjointBatches:
    """The paper's sample-DP estimator. Each unit is in one step.

    The steps are drawn in secret: a unit's number depends on the others, so with a public draw
    one unit would move the rest between batches.
    """

    def __init__(
        self,
        plan: Plan,
        gradients: BoundedGradients,
        units: PrivacyUnits,
        lr: float,
        radius: float,
        secret: np.random.Generator,
    ) -> None:
        self._plan, self._gradients, self._secret = plan, gradients, secret
        self._lr, self._radius = lr, radius
        self._step_of = secret.integers(plan.steps, size=units.count)[units.owners]

    def update(self, step: int) -> float:
        plan = self._plan
        assert plan.sparsity is not None
        by_pair, loss = self._gradients.by_margin(self._gradients.weights)
        in_batch = torch.from_numpy(self._step_of == step).to(by_pair.device)
        rate = self._lr / (plan.units / plan.steps)
        stepped = self._gradients.weights - rate * self._gradients.sum_on_all(by_pair * in_batch)
        peeled = peel(stepped, plan.sparsity, plan.noise * rate * plan.clip, self._secret)
        self._gradients.weights = project(peeled, self._radius)
        return loss

    def state(self) -> State:
        return as_tensors({"step_of": self._step_of})

    def load_state(self, state: State) -> None:
        self._step_of = as_arrays(state)["step_of"]
