"""Erases rows from a fitted model, in the best way that the rows at hand allow."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from trl_unlearn.bayes.fitting import FitSettings, repair_settings
from trl_unlearn.bayes.frames import Frame
from trl_unlearn.bayes.guides import Posterior
from trl_unlearn.bayes.learner import PosteriorLearner
from trl_unlearn.bayes.models import Fitted, Model
from trl_unlearn.bayes.removal import CollapseError, remove_sites, subtract
from trl_unlearn.bayes.sites import sites_of
from trl_unlearn.bayes.tallies import Tallies, counts_less
from trl_unlearn.bayes.thresholds import Search
from trl_unlearn.bayes.tuning import FrameLearner, ModelSpec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.table import Table
from trl_unlearn.ops.gaussians import Gaussian, natural_step, reset_to_prior


@dataclass(frozen=True)
class Unlearned:
    """A model that has forgotten, after a fit of so many `steps`. `curves` go into the events.

    `has_converged` says that a repair of a Gaussian reached the optimum, which is unique.
    """

    fitted: Fitted
    method: str
    rows_visited: int = 0
    steps: int = 0
    curves: dict[str, list[float]] = field(default_factory=dict)
    threshold: float | None = None
    has_converged: bool = False


@dataclass(frozen=True)
class Unlearner:
    """Trains a model, and erases rows from one. Every row that it gets must have a target.

    With `relearn`, the frame is learned again. `watch` sees each step that a retraining would take.
    """

    spec: ModelSpec
    settings: FitSettings
    relearn: bool
    watch: Callable[[int, Fitted], object] | None = None

    def with_seed(self, seed: int) -> "Unlearner":
        spec, settings = replace(self.spec, seed=seed), replace(self.settings, seed=seed)
        return Unlearner(spec, settings, self.relearn)

    def train(self, table: Table, frame: Frame | None = None) -> Fitted:
        """Fit a model from the prior, in `frame` or else in one that is learned first."""
        learned = FrameLearner(self.spec, table).frame() if frame is None else (frame, 0)
        learner = PosteriorLearner(table, *learned, self.settings)
        learner.run()
        return learner.fitted

    def without(
        self,
        old: Fitted,
        erased: Table,
        remaining: Table | None,
        method: str = "auto",
        threshold: float | None = None,
    ) -> Unlearned:
        """Erase rows. Raise `CollapseError` rather than return what may be worse than `old`."""
        frame = old.model.frame
        if method == "subtract" and not frame.is_conjugate:
            raise UserError("subtraction is for regression: for classes and votes, use sites")
        if not len(erased) and method not in ("repair", "retrain"):
            if remaining is None or old.kept or not old.is_refit:
                return Unlearned(old, "none")
            method = "retrain"  # The model stays, but its curves were measured on their rows too.
        frame_learner = None
        if remaining is not None and (self.relearn or method == "retrain"):
            try:
                frame_learner = FrameLearner(self.spec, remaining)
            except UserError:  # One class is left, say. The old frame still serves.
                if method == "retrain":
                    raise
        old = _uncounted(old, erased, remaining)
        if frame_learner is not None and frame_learner.origin == frame.origin:
            old = replace(old, model=replace(old.model, frame=frame_learner.marked(frame)))
            frame_learner = None
        else:
            old = _with_stale_frame(old)
        if remaining is not None and frame.is_conjugate and method in ("auto", "subtract", "sites"):
            is_exact = old.is_refit and not old.kept
            if is_exact and _would_show_in_rounding(frame, erased):
                return self._from_remaining(old, remaining, frame_learner, "retrain")
        if remaining is None or method not in ("auto", "repair", "retrain"):
            return self._from_erased(old, frame, erased, method, threshold)
        if method == "auto" and frame.is_conjugate and old.is_refit and frame_learner is None:
            with contextlib.suppress(CollapseError):
                return self._from_erased(old, frame, erased, "subtract", None)
        return self._from_remaining(old, remaining, frame_learner, method)

    def _from_remaining(
        self, old: Fitted, remaining: Table, frame_learner: FrameLearner | None, method: str
    ) -> Unlearned:
        before, start, visited = old.model.frame, None, 0
        frame, tuning_visits = (
            (before, old.tuning_visits) if frame_learner is None else frame_learner.frame()
        )
        same_classes = frame.encoder.target.get("values") == before.encoder.target.get("values")
        # Where tuning again is most of the work, a little more makes the result exact.
        is_cheap = frame_learner is not None and tuning_visits > old.passes * len(remaining)
        is_cold = method == "retrain" or (method == "auto" and is_cheap)
        if not (is_cold or frame.is_conjugate) and same_classes:
            start = _carried(old.model, frame, remaining) if frame_learner else old.model.posterior
        if frame_learner is not None:
            visited = tuning_visits + (start is not None) * len(remaining)
        settings = self.settings if start is None else repair_settings(self.settings, start)
        learner = PosteriorLearner(remaining, frame, tuning_visits, settings, start)
        curve = learner.run(self.watch if start is None else None)
        visited += learner.fit.rows_visited
        new = replace(learner.fitted, kept=old.kept if frame_learner is None else ())
        if start is None:
            return Unlearned(new, "retrain", visited, len(curve))
        new = replace(new, is_refit=False, passes=old.passes)
        has_converged = learner.fit.has_converged and settings.family != "flow"
        curves = {"forget/elbo": curve}
        return Unlearned(new, "repair", visited, len(curve), curves, has_converged=has_converged)

    def _from_erased(
        self, old: Fitted, frame: Frame, erased: Table, method: str, threshold: float | None
    ) -> Unlearned:
        """Unlearn from the erased rows alone. `frame` still knows their categories."""
        design, posterior, elbo = frame.design(erased), old.model.posterior, math.nan
        if old.row_gradients is None:
            gaussian, elbo = subtract(posterior.gaussian, old.elbo, design)
        else:
            max_norms, others = old.row_gradients.split(erased.prints)
            gaussian = remove_sites(posterior.gaussian, design, design.inputs.new_tensor(max_norms))
            old = replace(old, row_gradients=others, has_old_row_gradients=True)
        estimate = replace(posterior, gaussian=_without_unused(gaussian, old.model.frame))

        def with_posterior(new: Posterior, elbo: float) -> Fitted:
            is_refit = old.is_refit and math.isfinite(elbo)
            return replace(old, model=Model(old.model.frame, new), elbo=elbo, is_refit=is_refit)

        if method not in ("eubo", "reverse_kl"):
            fitted = with_posterior(estimate, elbo)
            if not frame.is_conjugate:
                return Unlearned(fitted, "sites", len(erased))
            if self.watch:
                self.watch(1, fitted)  # A regression is fitted in one step.
            return Unlearned(fitted, "subtract", len(erased), steps=1)
        search = Search(posterior, estimate, design, generator(self.settings.seed, method))
        # Its curve is not logged: it is the likelihood of the erased rows, and grows with them.
        (new, _), threshold = search.best(method, threshold)
        visited = len(erased) + search.rows_visited
        return Unlearned(with_posterior(new, math.nan), method, visited, threshold=threshold)


def _uncounted(old: Fitted, erased: Table, remaining: Table | None) -> Fitted:
    """Take the erased rows, and their people, out of the counts."""
    frame, tallies = old.model.frame, old.tallies
    if tallies is None and remaining is not None:  # Its counts may hold earlier deletions' rows.
        tallies = Tallies.of(remaining, frame)
        return replace(old, counts=frame.encoder.counts(remaining), tallies=tallies)
    if tallies is not None and len(erased):
        tallies = tallies.less(Tallies.of(erased, frame))
    counts = counts_less(old.counts, frame.encoder.counts(erased))
    return replace(old, counts=counts, tallies=tallies)


def _with_stale_frame(old: Fitted) -> Fitted:
    """Keep the old frame, with the name of each category that no row has any more blanked."""
    frame = old.model.frame
    encoder = frame.encoder.only(old.counts)
    if old.tallies is not None:
        encoder = encoder.marked(old.tallies.holders)
    stale = replace(frame, encoder=encoder, origin="" if frame.learned else frame.origin)
    return replace(old, model=replace(old.model, frame=stale), kept=tuple(frame.learned))


def _would_show_in_rounding(frame: Frame, erased: Table) -> bool:
    """Whether a subtraction would leave some of the precision's entries alone.

    Sums of marks are exact. So beside a refit to the remaining rows, only the entries that were
    subtracted from would differ in their last bits, and those name the erased rows' categories.
    """
    if frame.kernel is not None:  # Each row has some of every feature.
        return False
    return any(bool((rows.features == 0).any()) for rows in frame.design(erased).passes(once=True))


def _without_unused(gaussian: Gaussian, frame: Frame) -> Gaussian:
    if not (frame.has_a_weight_per_input and frame.encoder.unused.any()):
        return gaussian
    unused = np.tile(np.append(frame.encoder.unused, False), frame.likelihood.outputs)
    return reset_to_prior(gaussian, torch.from_numpy(unused).to(frame.device))


def _carried(old: Model, frame: Frame, table: Table) -> Posterior:
    """Carry a posterior into another frame, by way of its marginals at each row."""
    design, gaussian = frame.design(table), old.posterior.gaussian
    prior = Gaussian.prior(design.size, design.device, gaussian.is_diagonal)
    sites = sites_of(design, prior, seen=(old.frame.design(table), gaussian))
    # A flow's bends are tied to what each weight means.
    is_alike = frame.has_a_weight_per_input and design.size == len(gaussian.mean)
    flow = old.posterior.flow if is_alike else {}
    return replace(old.posterior, gaussian=natural_step(prior, sites), flow=flow)
