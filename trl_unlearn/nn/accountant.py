"""The privacy budget of one training run in your own loop."""

import dataclasses
import logging
from typing import Any, NoReturn

from trl_unlearn.core import seeding
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.nn.checks import is_number, require_count, require_positive
from trl_unlearn.privacy.mechanisms import noisy_count
from trl_unlearn.privacy.plan import COUNT_SHARE, NEIGHBOURS, Plan

logger = logging.getLogger(__name__)


class PrivacyAccountant:
    """Sets the noise so that `steps` steps spend `epsilon`, counts them, and refuses any more.

    `PrivateGradients` and `SparseEstimator` each make their own, as `.accountant`. The exact number
    of `units` never sets a scale: a noisy count does, and the budget pays for it.
    """

    def __init__(
        self,
        *,
        mechanism: str,
        unit: str,
        units: int,
        weights: int,
        epsilon: float,
        delta: float,
        steps: int,
        clip: float,
        batch_size: int | None = None,
        sparsity: int | None = None,
    ) -> None:
        if not (is_number(epsilon) and 0.01 <= epsilon <= 1000):
            raise UserError(f"epsilon must be from 0.01 to 1,000, not {epsilon!r}")
        if not (is_number(delta) and 0 < delta < 1):
            raise UserError(f"delta must be above 0 and below 1, not {delta!r}")
        require_positive("clip", clip)
        require_count("steps", steps)
        if batch_size is not None:
            require_count("batch_size", batch_size)
        self._settings: dict[str, Any] = {
            "mechanism": mechanism,
            "unit": unit,
            "budget": float(epsilon),
            "delta": float(delta),
            "steps": int(steps),
            "clip": float(clip),
            "sparsity": sparsity and int(sparsity),
        }
        self._batch_size = batch_size and int(batch_size)
        self._units, self._weights, self._taken = units, weights, 0
        self._plan: Plan | None = None

    @property
    def epsilon(self) -> float:
        """The epsilon spent so far. With a `batch_size`, working it out can take a second."""
        return 0.0 if self._plan is None else self._plan.spent(self._taken)

    @property
    def delta(self) -> float:
        return float(self._settings["delta"])

    @property
    def steps_taken(self) -> int:
        return self._taken

    @property
    def steps_left(self) -> int:
        return int(self._settings["steps"]) - self._taken

    @property
    def neighbours(self) -> str:
        """How two data sets differ if the guarantee makes them hard to tell apart."""
        return NEIGHBOURS[self._settings["unit"]]

    @property
    def plan(self) -> Plan:
        """The noisy count `units`, the `sample_rate` and the `noise`, which may all be shown.

        The count is drawn on first use, so a run that loads its state does not pay for it twice.
        """
        if self._plan is None:
            cost = COUNT_SHARE * self._settings["budget"]
            units = noisy_count(self._units, cost, seeding.secret_generator())
            rate = min(1.0, (self._batch_size or units) / units)
            plan = Plan(**self._settings, units=units, sample_rate=rate, count_epsilon=cost)
            self._plan = plan.calibrated()
            _warn_of(self._plan, self._weights)
        return self._plan

    def spend(self) -> Plan:
        """Count one step, before it reads any data, and return the plan that it must follow."""
        if self.steps_left <= 0:
            raise RunError(f"the privacy budget is spent: it paid for {self._taken} steps")
        plan = self.plan
        self._taken += 1
        return plan

    def state_dict(self) -> dict[str, Any]:
        """Return the account as JSON values. It holds no secret and no exact count."""
        return {
            "settings": self._settings | {"batch_size": self._batch_size},
            "plan": self._plan and dataclasses.asdict(self._plan),
            "steps_taken": self._taken,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue a saved account. Steps that this one has counted stay counted."""
        own = self.state_dict()
        if not own.keys() <= state.keys():
            raise UserError("this is not the state_dict of a private estimator")
        for name, value in own["settings"].items():
            if (saved := state["settings"].get(name)) != value:
                name = "epsilon" if name == "budget" else name
                raise UserError(f"the saved run has {name}={saved!r}, and this one {value!r}")
        if state["plan"] is None:
            return
        if own["plan"] not in (None, state["plan"]):
            raise UserError(
                "this estimator has already spent a budget of its own: load the state into a new "
                "one, before its first step"
            )
        self._plan, self._taken = Plan(**state["plan"]), max(self._taken, state["steps_taken"])

    def __getstate__(self) -> NoReturn:
        raise TypeError("a copy would spend the privacy budget again: save state_dict() instead")


def _warn_of(plan: Plan, weights: int) -> None:
    """Warn of a plan that is useless or empty, going by its noisy count alone."""
    if plan.is_mostly_noise(weights):
        logger.warning(
            "with about %d %ss and epsilon=%g, the model will be mostly noise: add data, raise "
            "epsilon or any batch_size, or train fewer weights",
            *(plan.units, plan.unit, plan.budget),
        )
    if plan.delta * plan.units >= 1:
        logger.warning(
            "delta=%g is not below 1/%d, so it would allow one %s to be exposed outright",
            *(plan.delta, plan.units, plan.unit),
        )
