"""The private sparse estimator, for your own linear reward head."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from trl_unlearn.core import seeding
from trl_unlearn.core.errors import UserError
from trl_unlearn.nn.accountant import PrivacyAccountant
from trl_unlearn.nn.checks import require_count, require_positive
from trl_unlearn.nn.votes import units_of
from trl_unlearn.privacy.labels import Labels
from trl_unlearn.privacy.pair_gradients import LinearComparisons
from trl_unlearn.privacy.plan import DEFAULT_DELTA
from trl_unlearn.rewards.sparse import BoundedGradients, Pursuit


class SparseEstimator:
    """Fits a linear reward with few non-zero weights to preference pairs, privately.

    It takes the place of the optimiser: each `step()` updates `head.weight`. In each of three
    rounds it keeps the largest weights, chooses as many more by the exponential mechanism, and
    takes noisy gradient steps on those alone. So its error hardly grows with the number of
    features. The steps are those of `Pursuit`, which the trainer takes too.

    Args:
        head: An `nn.Linear(features, 1)`. Its bias cancels in every pair, and is left alone.
        chosen, rejected: The features, each `[pairs, features]`.
        users: An id for each pair, to protect each person with all of their votes. None protects
            single pairs.
        sparsity: How many weights may be non-zero.
        epsilon, delta, steps: The budget, and the number of steps that spends it.
        lr: The first step's learning rate, which then falls to zero.
        clip: A pair whose features differ by more than this counts for that much less. The noise
            is in proportion to it, so scale small features up by a constant until they differ by
            about this much.
    """

    def __init__(
        self,
        head: nn.Linear,
        chosen: Tensor,
        rejected: Tensor,
        *,
        users: Any,
        sparsity: int,
        epsilon: float,
        steps: int = 60,
        delta: float = DEFAULT_DELTA,
        lr: float = 4.0,
        clip: float = 1.0,
    ) -> None:
        units = units_of(chosen, rejected, users)
        if not isinstance(head, nn.Linear) or head.weight.shape != (1, *chosen.shape[1:]):
            raise UserError(
                "head must be an nn.Linear(features, 1), and chosen and rejected [pairs, features]"
            )
        require_count("sparsity", sparsity)
        require_positive("lr", lr)
        self.accountant = PrivacyAccountant(
            mechanism="pursuit",
            unit="pair" if users is None else "user",
            units=units.count,
            weights=head.in_features,
            epsilon=epsilon,
            delta=delta,
            steps=steps,
            clip=clip,
            sparsity=min(sparsity, head.in_features),
        )
        # The estimator's own copy is float32: a norm in half precision would bound a pair loosely.
        self._head, self._lr, device = head, lr, head.weight.device
        self._fitted = nn.utils.skip_init(nn.Linear, head.in_features, 1, False, device=device)
        self._fitted.float()
        differences = chosen.detach().to(device).float() - rejected.detach().to(device).float()
        self._gradients = BoundedGradients(
            LinearComparisons(self._fitted, differences.nan_to_num_(0.0, 0.0, 0.0)),
            Labels(len(chosen), 0.0, False, seeding.secret_generator()),
            units,
            clip,
        )

    @functools.cached_property
    def _pursuit(self) -> Pursuit:
        """Made at the first step, so it starts from the head as it is by then."""
        self._fitted.weight.detach().copy_(self._head.weight.detach())
        plan, secret = self.accountant.plan, seeding.secret_generator()
        return Pursuit(plan, self._gradients, self._lr, math.inf, secret)

    @torch.enable_grad()
    def step(self) -> None:
        """Spend one step, and update the head. The loss is not private, so it is not returned."""
        step = self.accountant.steps_taken
        self.accountant.spend()
        self._pursuit.update(step)
        self._head.weight.detach().copy_(self._fitted.weight.detach())

    def state_dict(self) -> dict[str, Any]:
        """Return what has been spent and the round in progress, to be saved with the head."""
        pursuit = self._pursuit.state() if self.accountant.steps_taken else None
        return self.accountant.state_dict() | {"pursuit": pursuit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pursuit = state.get("pursuit")
        if pursuit and len(pursuit["weights"]) != self._head.in_features:
            raise UserError(f"the saved run has {len(pursuit['weights'])} features")
        self.accountant.load_state_dict(state)
        if pursuit:
            self._pursuit.load_state({name: each.cpu() for name, each in pursuit.items()})
