"""Fits one seed's posterior, and records what unlearning will need of the rows."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace

from trl_unlearn.bayes.fitting import Fit, FitSettings
from trl_unlearn.bayes.frames import Frame
from trl_unlearn.bayes.guides import Posterior
from trl_unlearn.bayes.models import Fitted, Model
from trl_unlearn.bayes.sites import row_gradient_norms
from trl_unlearn.bayes.tallies import RowGradients, Tallies
from trl_unlearn.core.state import State
from trl_unlearn.core.table import Table

logger = logging.getLogger(__name__)


class PosteriorLearner:
    """Fits a posterior in a frame, from the prior or `start`. With `saved`, it resumes a fit."""

    def __init__(
        self,
        table: Table,
        frame: Frame,
        tuning_visits: int,
        settings: FitSettings,
        start: Posterior | None = None,
        saved: State | None = None,
    ) -> None:
        if frame.is_conjugate and settings.family == "flow":
            settings = replace(settings, family="full")  # The true posterior is that Gaussian.
        self._frame, self._prints, self._tuning_visits = frame, table.prints, tuning_visits
        self._counts, self._tallies = frame.encoder.counts(table), Tallies.of(table, frame)
        self._design = design = frame.design(table)
        if start is not None and saved is not None:
            self.fit = Fit.resumed(design, settings, start, saved)
        else:
            self.fit = Fit(design, settings, start)

    @functools.cached_property
    def _last_row_gradients(self) -> RowGradients:
        norms = row_gradient_norms(self._design, self.fit.posterior.gaussian)
        return RowGradients(self._prints, norms.cpu().numpy())

    @property
    def fitted(self) -> Fitted:
        fit, frame = self.fit, self._frame
        row_gradients = self._last_row_gradients if fit.is_done and not frame.is_conjugate else None
        model, passes = Model(frame, fit.posterior), fit.rows_visited / len(self._design)
        return Fitted(
            model, fit.elbo, self._counts, self._tallies, passes, self._tuning_visits, row_gradients
        )

    def step(self) -> float:
        """Take one step, and return the ELBO."""
        self.fit.step()
        if self.fit.is_done and not self.fit.has_converged:
            logger.warning(
                "the posterior has not converged in %d steps: raise steps", self.fit.taken
            )
        return self.fit.elbo

    def run(self, watch: Callable[[int, Fitted], object] | None = None) -> list[float]:
        """Fit to the end, showing `watch` each step's model. Return the ELBO after each step."""
        curve = []
        while not self.fit.is_done:
            curve.append(self.step())
            if watch:
                watch(len(curve), self.fitted)
        return curve
