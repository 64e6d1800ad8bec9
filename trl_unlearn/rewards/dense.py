"""Descent on every weight, with plain gradients or with DP-SGD's."""

import numpy as np
import torch

from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import State
from trl_unlearn.rewards.comparisons import Comparisons, passes
from trl_unlearn.rewards.labels import Labels
from trl_unlearn.rewards.plan import Plan
from trl_unlearn.rewards.units import Units


class DenseEstimator:
    """The learning rate falls to zero, which averages the noise away."""

    def __init__(
        self,
        plan: Plan,
        comparisons: Comparisons,
        labels: Labels,
        units: Units,
        optimiser: torch.optim.Optimizer,
        seed: int,
        secret: np.random.Generator,
    ) -> None:
        self._plan, self._comparisons, self._labels, self._units = plan, comparisons, labels, units
        self._lr, self._seed, self._secret = optimiser.defaults["lr"], seed, secret
        self._optimiser = optimiser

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
        """An empty batch is a step like any other, of noise alone."""
        plan, weights = self._plan, self._comparisons.weights
        rows = self._units.sample(plan.sample_rate, self._secret)
        total = self._comparisons.sum_of_clipped(rows, self._labels, self._units, plan.clip)
        noise = torch.from_numpy(self._secret.standard_normal(len(total), np.float32))
        total += plan.noise * plan.clip * noise.to(total.device)
        parts = (total / plan.expected_batch).split([weight.numel() for weight in weights])
        for weight, part in zip(weights, parts, strict=True):
            weight.grad = part.view_as(weight)

    def _gradient(self, step: int) -> float | None:
        rows = self._units.sample(self._plan.sample_rate, generator(self._seed, "batch", step))
        losses = []
        for part in passes(rows, self._comparisons.pairs_per_pass):
            loss = self._labels.loss_on(part)(self._comparisons.margins(part)).sum()
            (loss / self._plan.expected_batch).backward()
            losses.append(loss.detach())
        return float(torch.stack(losses).sum().cpu()) / len(rows) if losses else None

    def state(self) -> State:
        return {str(index): own for index, own in self._optimiser.state_dict()["state"].items()}

    def load_state(self, state: State) -> None:
        moments = {
            int(index): {name: value.clone() for name, value in own.items()}
            for index, own in state.items()
        }
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
