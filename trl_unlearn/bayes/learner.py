"""One seed's model on its way from rows to a posterior."""

import logging
from dataclasses import replace

from trl_unlearn.bayes.fitting import Fit, Recipe
from trl_unlearn.bayes.frames import Frame
from trl_unlearn.bayes.guides import Posterior
from trl_unlearn.bayes.models import Fitted, Model
from trl_unlearn.core.state import State
from trl_unlearn.core.table import Table

logger = logging.getLogger(__name__)


class Learner:
    """From nothing, or from `start`. With the `saved` state of a fit, that one goes on."""

    def __init__(
        self,
        table: Table,
        frame: Frame,
        tuning_visits: int,
        recipe: Recipe,
        start: Posterior | None = None,
        saved: State | None = None,
    ) -> None:
        if frame.is_conjugate and recipe.family == "flow":
            recipe = replace(recipe, family="full")  # The true posterior is that Gaussian.
        self._frame, self._rows, self._tuning_visits = frame, len(table), tuning_visits
        self._counts, design = frame.encoder.counts(table), frame.design(table)
        if start is not None and saved is not None:
            self.fit = Fit.resumed(design, recipe, start, saved)
        else:
            self.fit = Fit(design, recipe, start)

    @property
    def fitted(self) -> Fitted:
        model, passes = Model(self._frame, self.fit.posterior), self.fit.rows_visited / self._rows
        return Fitted(model, self.fit.elbo, self._counts, passes, self._tuning_visits)

    def step(self) -> float:
        """Returns the ELBO."""
        self.fit.step()
        if self.fit.is_done and not self.fit.has_converged:
            logger.warning(
                "the posterior has not converged in %d steps: raise steps", self.fit.taken
            )
        return self.fit.elbo

    def run(self) -> list[float]:
        """To the end. Returns the ELBO after each step."""
        curve = []
        while not self.fit.is_done:
            curve.append(self.step())
        return curve
