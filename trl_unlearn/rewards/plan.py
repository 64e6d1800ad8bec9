"""How a run keeps to its budget, and what it may then claim."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.ops import accounting

# A stored run resumes with this too, so changing it needs a new format version.
PURSUIT_ROUNDS = 3
NEIGHBOURS = {
    "pair": "one pair is added or removed, leaving an empty place; the number of places, "
    "after ties and equal pairs are left out, is public",
    "user": "all of one user's votes are added or removed, leaving an empty place; the number "
    "of users with a usable vote is public",
    "label": "one pair's chosen and rejected are swapped; the responses, and which votes were "
    "ties, are public",
}
NOT_COVERED = [
    "held-out metrics, which reveal the test file",
    "tuning, other seeds and other runs on the same data: each spends its own epsilon",
    "whatever a backbone learned before this run",
    "the private/ folder",
    "the counts under `data` in summary.json",
]


@dataclass(frozen=True)
class Plan:
    """Fixed before training, from the config and the number of units alone.

    `noise` is a multiple of the sensitivity or, under randomised response, the chance of a flip.
    """

    mechanism: str
    unit: str
    budget: float | None
    delta: float
    units: int
    steps: int
    sample_rate: float
    clip: float
    sparsity: int | None
    noise: float = 0.0

    @property
    def is_private(self) -> bool:
        return self.budget is not None

    @property
    def expected_batch(self) -> float:
        return self.sample_rate * self.units

    @property
    def period(self) -> int:
        """Steps between two choices of a sparse support. Few choices leave each little noise."""
        return math.ceil(self.steps / PURSUIT_ROUNDS) if self.mechanism == "pursuit" else 1

    def calibrated(self) -> "Plan":
        if self.budget is None:
            return self
        if self.mechanism == "randomised_response":
            return dataclasses.replace(self, noise=accounting.flip_chance(self.budget))
        try:
            noise = accounting.calibrate(
                lambda each: self._account(each, self.steps)[0],
                self.budget,
                self._guess(self.budget),
            )
        except ValueError as error:
            raise UserError(
                f"privacy.epsilon={self.budget} and privacy.delta={self.delta}: {error}"
            ) from error
        return dataclasses.replace(self, noise=noise)

    def _guess(self, budget: float) -> float:
        """The PRV accountant is slow, so its search starts from RDP's answer."""
        if self.sample_rate == 1:
            return 1.0
        return accounting.calibrate(
            lambda noise: accounting.rdp_epsilon(noise, self.sample_rate, self.steps, self.delta),
            budget,
        )

    def _account(self, noise: float, steps: int) -> tuple[float, str]:
        assert self.budget is not None
        match self.mechanism, self.sparsity:
            case "dp_sgd", _:
                return accounting.dp_sgd_epsilon(noise, self.sample_rate, steps, self.delta)
            case "pursuit", _:
                return accounting.pursuit_epsilon(noise, steps, self.period, self.delta), "zCDP"
            case "disjoint_batches", int(sparsity):
                epsilon = accounting.peeling_epsilon(noise, sparsity, self.delta)
                return epsilon, "zCDP or plain composition in a batch, parallel over batches"
        return self.budget, "randomised response, once for each label"

    def spent(self, step: int) -> float:
        """The budget bounds every step, whatever an accountant's rounding says."""
        assert self.budget is not None
        return min(self._account(self.noise, step)[0], self.budget) if step else 0.0

    def statement(self, step: int) -> dict[str, Any]:
        if not self.is_private:
            return {"epsilon": None, **dataclasses.asdict(self)}
        return {
            "epsilon": self.spent(step),
            "neighbours": NEIGHBOURS[self.unit],
            "accountant": self._account(self.noise, max(step, 1))[1],
            **dataclasses.asdict(self),
            "not_covered": NOT_COVERED,
        }
