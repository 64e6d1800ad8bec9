"""Trains one reward model with the estimator that its privacy plan calls for."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn, optim

from trl_unlearn.core import seeding
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.privacy.distributed import ProcessGroup
from trl_unlearn.privacy.dp_sgd import DenseEstimator
from trl_unlearn.privacy.labels import Labels
from trl_unlearn.privacy.pair_gradients import Comparisons, LinearComparisons
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.privacy.units import PrivacyUnits
from trl_unlearn.rewards.scorers import trained_weights
from trl_unlearn.rewards.sparse import BoundedGradients, DisjointBatches, Pursuit


class Estimator(Protocol):
    """An algorithm that updates a reward model's weights."""

    def update(self, step: int) -> float | None:
        """Take the step with this number, from 0. The loss that it may return is not private."""

    def state(self) -> State: ...

    def load_state(self, state: State) -> None: ...


@dataclass(frozen=True)
class OptimiserSettings:
    """Settings that the guarantee does not depend on."""

    lr: float
    as_published: bool
    radius: float
    seed: int
    weight_decay: float = 0.0


class RewardLearner:
    """One seed's reward model, with its labels and its estimator."""

    def __init__(
        self,
        plan: Plan,
        scorer: nn.Module,
        comparisons: Comparisons,
        units: PrivacyUnits,
        settings: OptimiserSettings,
        group: ProcessGroup | None = None,
    ) -> None:
        self.plan, self.scorer = plan, scorer
        secret = seeding.secret_generator()
        flip = plan.noise if plan.mechanism == "randomised_response" else 0.0
        self._labels = labels = Labels(len(units.owners), flip, settings.as_published, secret)

        self._estimator: Estimator
        if plan.sparsity is None:
            *body, head = comparisons.weights
            groups: list[State] = [
                {"params": body},
                {"params": [head], "weight_decay": settings.weight_decay},
            ]
            optimiser = (optim.SGD if settings.as_published else optim.Adam)(groups, settings.lr)
            self._estimator = DenseEstimator(
                plan, comparisons, labels, units, optimiser, settings.seed, secret, group
            )
            return
        assert isinstance(comparisons, LinearComparisons)
        gradients = BoundedGradients(comparisons, labels, units, plan.clip)
        radius = settings.radius if settings.as_published else math.inf
        if plan.mechanism == "disjoint_batches":
            self._estimator = DisjointBatches(plan, gradients, units, settings.lr, radius, secret)
        else:
            self._estimator = Pursuit(plan, gradients, settings.lr, radius, secret)

    def update(self, step: int) -> float | None:
        """Take a step, and return the training loss unless that would break the guarantee."""
        loss = self._estimator.update(step)
        return None if self.plan.is_private else loss

    def helps_with(self, order: Array) -> bool:
        assert isinstance(self._estimator, DenseEstimator)
        return self._estimator.helps_with(order)

    def weights(self) -> dict[str, Tensor]:
        return trained_weights(self.scorer)

    def state(self) -> State:
        return {
            "plan": dataclasses.asdict(self.plan),
            "weights": self.weights(),
            "signs": self._labels.signs,
            "estimator": self._estimator.state(),
        }

    def load_state(self, state: State) -> None:
        copy_into(self.weights(), state["weights"])
        self._labels.signs.copy_(state["signs"])
        self._estimator.load_state(state["estimator"])
