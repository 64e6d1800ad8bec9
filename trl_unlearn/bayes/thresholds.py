"""Chooses lambda for the paper's objectives, and refuses a collapse, with no retrained model."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from trl_unlearn.bayes.design import Design
from trl_unlearn.bayes.guides import Posterior
from trl_unlearn.bayes.objectives import ObjectiveResult, Objectives
from trl_unlearn.bayes.predictions import predict
from trl_unlearn.bayes.program import log_likelihood
from trl_unlearn.bayes.removal import CollapseError
from trl_unlearn.ops.gaussians import LinAlgError

# Shares of the old posterior that the adjusted likelihood may heed. Lambda itself means less the
# more weights there are.
MASSES = (0.5, 0.8, 0.95, 0.99, 0.999)
TOLERATED = 1.1


class Search:
    """Tries lambdas, and judges each by `estimate`: site removal's stand-in for retraining."""

    def __init__(
        self, old: Posterior, estimate: Posterior, erased: Design, rng: np.random.Generator
    ) -> None:
        self._objectives, self._erased = Objectives(old, estimate.gaussian, rng), erased
        self._aim, self.rows_visited = predict(erased, estimate), 0
        self.nothing = self._distance(old)

    def _distance(self, posterior: Posterior) -> float:
        found = float(self._aim.divergences(predict(self._erased, posterior)).mean())
        return found if math.isfinite(found) else math.inf

    def _log_likelihood(self, weights: torch.Tensor) -> torch.Tensor:
        self.rows_visited += len(self._erased)
        return log_likelihood(self._erased, weights)

    @functools.cached_property
    def _at_pool(self) -> torch.Tensor:
        return self._log_likelihood(self._objectives.pool)

    def attempt(self, method: str, log_lambda: float) -> tuple[float, ObjectiveResult | None]:
        """Run an objective. Return its KL from the estimate, on the erased rows, and its result."""
        try:
            if method == "eubo":
                outcome = self._objectives.eubo(self._log_likelihood, log_lambda)
            else:
                outcome = self._objectives.reverse_kl(self._at_pool, log_lambda)
            return self._distance(outcome.posterior), outcome
        except (LinAlgError, AssertionError):  # Pyro's spline asserts that it has no NaN.
            return math.inf, None

    def best(self, method: str, threshold: float | None) -> tuple[ObjectiveResult, float]:
        """Return a result and its lambda: `threshold`, or the one nearest the estimate."""
        if threshold is None:
            logs: Sequence[float] = [self._objectives.log_lambda_for(mass) for mass in MASSES]
        else:
            logs = [math.log(threshold) if threshold else -math.inf]
        tried = ((*self.attempt(method, each), each) for each in logs)
        distance, outcome, log_lambda = min(tried, key=lambda each: each[0])
        if outcome is None or distance > TOLERATED * self.nothing:
            where = "every lambda tried" if threshold is None else f"lambda {threshold:g}"
            raise CollapseError(
                f"{method} collapses at {where}: on the erased rows its KL from an estimate of "
                f"retraining is {distance:.2g}, and that of doing nothing {self.nothing:.2g}. "
                "The default method gives that estimate itself"
            )
        return outcome, math.exp(log_lambda) if threshold is None else threshold
