"""The job that fits a Bayesian model for each seed, or saves one that has been unlearned."""

import math
from collections.abc import Callable, Sequence

from trl_unlearn.bayes.guides import Posterior
from trl_unlearn.bayes.learner import PosteriorLearner
from trl_unlearn.bayes.models import Fitted, Model
from trl_unlearn.bayes.unlearning import Unlearned
from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.core.personal import PRIVATE
from trl_unlearn.core.state import State
from trl_unlearn.ops.gaussians import Gaussian


def elbo_of(fitted: Fitted) -> Metrics:
    return Metrics({"train/elbo": fitted.elbo} if math.isfinite(fitted.elbo) else {})


def _prior_of(model: Model) -> Model:
    """Return the model as it was before its fit. It is the same after a deletion and a refit."""
    mean = model.posterior.gaussian.mean
    return Model(model.frame, Posterior(Gaussian.prior(len(mean), mean.device), {}))


class Curves:
    """Gathers the points that training would log, for a fit that a deletion makes by itself."""

    def __init__(
        self, measure: Callable[[Model, bool], Metrics], log_every: int, eval_every: int
    ) -> None:
        self._measure, self._log_every, self._eval_every = measure, log_every, eval_every
        self.series: dict[str, list[float]] = {}

    def add(self, step: int, fitted: Fitted) -> None:
        metrics = elbo_of(fitted) if step % self._log_every == 0 else Metrics()
        if self._eval_every and step % self._eval_every == 0:
            metrics.update(self._measure(fitted.model, False))
        for tag, value in metrics.scalars.items():
            own = self.series.setdefault(tag, [])
            own += [*[math.nan] * (step - 1 - len(own)), value]


class BayesJob:
    """Steps each member's fit, and reports it. An `Unlearned` member has no steps left.

    `measure` gets a model, and whether it is the last. `rows` identifies the training rows.
    """

    def __init__(
        self,
        members: Sequence[PosteriorLearner | Unlearned],
        steps: int,
        measure: Callable[[Model, bool], Metrics],
        counts: State,
        rows: str = "",
    ) -> None:
        self.step = 0
        self._members, self._steps = members, steps
        self._measure, self._counts, self._rows = measure, counts, rows

    def advance(self, limit: int) -> None:
        learners = (each for each in self._members if isinstance(each, PosteriorLearner))
        unfinished = [each for each in learners if not each.fit.is_done]
        for learner in unfinished:
            learner.step()
        self.step = self.step + 1 if unfinished else self._steps

    def _read(
        self, member: PosteriorLearner | Unlearned, measure: Callable[[Fitted], Metrics]
    ) -> Metrics:
        """Measure a member. Last values go where its fit ended, or they would squash the curve."""
        taken = member.fit.taken if isinstance(member, PosteriorLearner) else member.steps
        if self.step < self._steps:
            return measure(member.fitted) if self.step == taken else Metrics()
        last, before = measure(member.fitted), min(taken, self._steps - 1)
        curves = member.curves if isinstance(member, Unlearned) else {}
        series = {
            tag: [*(curves.get(tag, []) + [math.nan] * before)[:before], value]
            for tag, value in last.scalars.items()
        }
        return Metrics({}, last.images, series)

    def take_metrics(self) -> list[Metrics]:
        metrics = [self._read(each, elbo_of) for each in self._members]
        for own, member in zip(metrics, self._members, strict=True):
            if isinstance(member, Unlearned):
                own.series |= {
                    tag: each for tag, each in member.curves.items() if tag.startswith("forget/")
                }
        return metrics

    def evaluate(self) -> list[Metrics]:
        if self.step == 0:
            return [self._measure(_prior_of(each.fitted.model), False) for each in self._members]
        return [self._read(each, self._scores) for each in self._members]

    def _scores(self, fitted: Fitted) -> Metrics:
        """Score a model. A personal one's picture is private, since it would show people's rows."""
        metrics = self._measure(fitted.model, self.step == self._steps)
        if fitted.model.frame.is_personal:
            metrics.images = {PRIVATE + tag: each for tag, each in metrics.images.items()}
        return metrics

    def model(self, member: int) -> State:
        fitted = self._members[member].fitted
        mark = {"has_personal_posterior": True} if fitted.has_personal_posterior else {}
        return {"method": "bayes", "step": self.step} | fitted.model.state() | mark

    def facts(self, member: int) -> State:
        fitted = self._members[member].fitted
        frame = fitted.model.frame
        task = "preference" if frame.has_votes else "classification"
        task = "regression" if frame.is_conjugate else task
        return {
            "data": self._counts,
            "unlearning": {"task": task, "learned": frame.learned, "kept": fitted.all_kept},
        }

    def member_state(self, member: int) -> State:
        own = self._members[member]
        state = {"fitted": own.fitted.state()}
        if isinstance(own, Unlearned) or self.step == self._steps:
            return state
        return state | {"fit": own.fit.state(), "rows": self._rows}

    def load_member_state(self, member: int, state: State) -> None:
        """Do nothing: a resumed member is built from its checkpoint, frame and all."""
