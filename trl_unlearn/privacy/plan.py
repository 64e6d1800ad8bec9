"""The privacy plan of a run: its noise, its sampling, and the claim that follows from them."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.format_1.privacy import noise_tells_count, public_statement
from trl_unlearn.core.interfaces import Array
from trl_unlearn.privacy import accounting

# A stored run resumes with this too, so changing it needs a new format version.
PURSUIT_ROUNDS = 3
# The shares of the budget that pay for the count of the units, and for all held-out metrics.
COUNT_SHARE, HELD_OUT_SHARE = 0.04, 0.15
# The least and the most of the budget that pays for scaling the features, and its part of delta.
SCALING_SHARES, BIN_DELTA_SHARE = (0.02, 0.2), 0.01
# It is fixed, since one that followed the number of units would give that away.
DEFAULT_DELTA = 1e-7
# A model is poor once the noise, averaged over the run, passes this share of the clip.
MOST_NOISE = 0.25
NEIGHBOURS = {
    "pair": "one pair is added or removed",
    "user": "all of one user's votes are added or removed",
    "label": "the responses and the ties are the same, and one pair's order is swapped",
}
NOT_COVERED = [
    "tuning, other seeds and other runs on the same data: each spends its own epsilon",
    "whatever a backbone learned before this run",
    "the private/ folder, what `eval` prints, and how long training took",
    "warnings and errors about the data, which may name ids",
]
NOT_PEOPLE = "people: someone who gave several votes is not protected at this epsilon"
PUBLIC_HELD_OUT = "the held-out votes, which data.test_is_public declares public"


@dataclass(frozen=True)
class Plan:
    """A run's privacy settings, fixed before training from the config and a count of the units.

    `noise` is a multiple of the sensitivity or, under randomised response, the chance of a flip.
    `units` is the count, with noise that costs `count_epsilon` unless it needs none. `held_out`
    says whether a private run's metrics are `private` or `public`. Its private `evaluations`
    together cost as much as one release with `held_out_noise`, and estimating the features' scales
    as much as one with `scaling_noise`.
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
    count_epsilon: float = 0.0
    held_out: str | None = None
    evaluations: int = 0
    held_out_noise: float = 0.0
    count_is_public: bool = False
    scaling_noise: float = 0.0

    @classmethod
    def stated_in(cls, statement: dict[str, Any]) -> "Plan":
        """Return the plan that a `statement` was made from."""
        names = {field.name for field in dataclasses.fields(cls)} & statement.keys()
        return cls(**{name: statement[name] for name in names})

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

    @property
    def is_pure(self) -> bool:
        """Whether delta is 0, which rules Gaussian noise out."""
        return self.mechanism == "randomised_response"

    @property
    def log_bin_delta(self) -> float:
        """The log of the chance allowed that scaling shows a bin of values with one unit in it.

        Outside that event it is a Gaussian release. The event adds up to e**epsilon times its
        chance to delta.
        """
        assert self.budget is not None
        return math.log(BIN_DELTA_SHARE * self.delta) - self.budget

    @property
    def _other_costs(self) -> tuple[float, float]:
        """The delta left for the accountant, and the zCDP cost of the metrics and the scaling."""
        delta = self.delta * (1 - BIN_DELTA_SHARE) if self.scaling_noise else self.delta
        noises = self.held_out_noise, self.scaling_noise
        return delta, sum(1 / (2 * noise**2) for noise in noises if noise)

    def calibrated(self, scaling_noise: float = 0.0) -> "Plan":
        """Set the noise, so that all that the run releases keeps to the budget.

        `scaling_noise` is what the scaling asks for, if any. It gets that within `SCALING_SHARES`.
        The count's epsilon is simply added to the rest's. A tighter account would need the
        sampling rate to be fixed beforehand, and that follows from the count.
        """
        if self.budget is None:
            return self
        left, pays = self.budget - self.count_epsilon, self.held_out == "private"
        if self.is_pure:
            paid = HELD_OUT_SHARE * left if pays else 0.0
            flip = accounting.flip_chance(left - paid)
            return dataclasses.replace(self, noise=flip, held_out_noise=paid and 1 / paid)
        try:
            alone = accounting.calibrate(
                lambda noise: accounting.gaussian_epsilon(noise, 1, self.delta), left
            )
            plan = dataclasses.replace(self, held_out_noise=pays * alone / HELD_OUT_SHARE**0.5)
            if scaling_noise:
                most, least = (alone / share**0.5 for share in SCALING_SHARES)
                plan = dataclasses.replace(plan, scaling_noise=min(max(scaling_noise, least), most))
            noise = accounting.calibrate(
                lambda each: plan._account(each, self.steps)[0], left, plan._guess(left)
            )
        except ValueError as error:
            raise UserError(
                f"privacy.epsilon={self.budget} and privacy.delta={self.delta}: {error}"
            ) from error
        return dataclasses.replace(plan, noise=noise)

    def _guess(self, budget: float) -> float:
        """Return RDP's noise for the budget, at which the slow PRV search then starts."""
        if self.sample_rate == 1:
            return 1.0
        how = self.sample_rate, self.steps, *self._other_costs
        return accounting.calibrate(lambda noise: accounting.rdp_epsilon(noise, *how), budget)

    def _account(self, noise: float, steps: int) -> tuple[float, str]:
        """Return the epsilon of `steps` and all other releases but the count, and its source."""
        assert self.budget is not None
        rest = self._other_costs
        match self.mechanism, self.sparsity:
            case "dp_sgd", _:
                return accounting.dp_sgd_epsilon(noise, self.sample_rate, steps, *rest)
            case "pursuit", _:
                return accounting.pursuit_epsilon(noise, steps, self.period, *rest), "zCDP"
            case "disjoint_batches", int(sparsity):
                epsilon = accounting.peeling_epsilon(noise, sparsity, *rest)
                return epsilon, "zCDP or plain composition in a batch, parallel over batches"
        return self.budget, "randomised response, once for each label"

    def renyi_curve(self) -> Array:
        """Return the RDP of all steps and all other releases but the count, if they are noised."""
        rho, curve = self._other_costs[1], 0 * accounting.ORDERS
        if self.mechanism == "dp_sgd":
            curve = accounting.dp_sgd_curve(self.noise, self.sample_rate, self.steps)
        elif self.mechanism == "pursuit":
            rho += accounting.pursuit_rho(self.noise, self.steps, self.period)
        else:
            assert self.sparsity is not None
            rho += accounting.peeling_rho(self.noise, self.sparsity)
        total: Array = curve + rho * accounting.ORDERS
        return total

    def spent(self, step: int) -> float:
        """Return the epsilon after `step` steps, which rounding cannot take past the budget."""
        assert self.budget is not None
        if noise_tells_count(dataclasses.asdict(self)):
            return self.budget
        trained = self._account(self.noise, step)[0] if step else 0.0
        return min(self.count_epsilon + trained, self.budget)

    def evaluation_share(self, step: int) -> float:
        """Return an evaluation's part of the held-out budget. The last one gets half."""
        if self.evaluations == 1:
            return 1.0
        return 0.5 if step == self.steps else 0.5 / (self.evaluations - 1)

    def is_mostly_noise(self, weights: int) -> bool:
        return self.units < self._units_to_stand_out(weights)

    def units_needed(self, weights: int) -> int:
        """Estimate the fewest units that this budget can train `weights` on, with all in a step."""
        whole = dataclasses.replace(self, sample_rate=1.0).calibrated()
        return whole._units_to_stand_out(weights)

    def _units_to_stand_out(self, weights: int) -> int:
        """Estimate the fewest units whose gradient stands out from this noise, at this rate."""
        if self.is_pure:  # Its noise averages away with the votes' own.
            return 0
        if self.mechanism == "disjoint_batches":
            spread = self.noise * self.steps * math.sqrt(2 * (self.sparsity or weights))
        else:
            noised = min(2 * self.sparsity, weights) if self.sparsity else weights
            spread = self.noise * math.sqrt(noised / self.steps) / self.sample_rate
        return math.ceil(spread / MOST_NOISE)

    def statement(self, step: int) -> dict[str, Any]:
        if not self.is_private:
            return {"epsilon": None, **dataclasses.asdict(self)}
        not_covered = [NOT_PEOPLE] * (self.unit != "user")
        not_covered += [PUBLIC_HELD_OUT] * (self.held_out == "public")
        where = ", in the training file, the held-out file or both" * (self.held_out == "private")
        stated = {
            "epsilon": self.spent(step),
            "neighbours": NEIGHBOURS[self.unit] + where,
            "accountant": self._account(self.noise, max(step, 1))[1],
            **dataclasses.asdict(self),
            "not_covered": not_covered + NOT_COVERED,
        }
        return public_statement(stated)
