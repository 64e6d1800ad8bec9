"""The job of fitting Bayesian models, one for each seed, or of writing down one that forgot."""

import math
from collections.abc import Callable, Sequence

from trl_unlearn.bayes.learner import PosteriorLearner
from trl_unlearn.bayes.models import Fitted, Model
from trl_unlearn.bayes.unlearning import Unlearned
from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.core.personal import PRIVATE
from trl_unlearn.core.state import State


def elbo_of(fitted: Fitted) -> Metrics:
    return Metrics({"train/elbo": fitted.elbo} if math.isfinite(fitted.elbo) else {})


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
    """`members` is empty if they are to come from checkpoints, through `restore`.

    `measure` gets a model, and whether it is the last. `rows` identifies the training rows.
    """

    def __init__(
        self,
        members: Sequence[PosteriorLearner | Unlearned],
        steps: int,
        measure: Callable[[Model, bool], Metrics],
        counts: State,
        restore: Callable[[int, State], PosteriorLearner | Unlearned] | None = None,
        rows: str = "",
    ) -> None:
        self.step = 0
        self._members, self._steps = dict(enumerate(members)), steps
        self._measure, self._counts, self._restore, self._rows = measure, counts, restore, rows

    def advance(self, limit: int) -> None:
        learners = (each for each in self._members.values() if isinstance(each, PosteriorLearner))
        unfinished = [each for each in learners if not each.fit.is_done]
        for learner in unfinished:
            learner.step()
        self.step = self.step + 1 if unfinished else self._steps

    def _read(
        self, member: PosteriorLearner | Unlearned, measure: Callable[[Fitted], Metrics]
    ) -> Metrics:
        """Last values go where the member's fit ended. At `steps`, they would squash a curve."""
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
        metrics = [self._read(each, elbo_of) for each in self._members.values()]
        for own, member in zip(metrics, self._members.values(), strict=True):
            if isinstance(member, Unlearned):
                own.series |= {
                    tag: each for tag, each in member.curves.items() if tag.startswith("forget/")
                }
        return metrics

    def evaluate(self) -> list[Metrics]:
        return [self._read(each, self._scores) for each in self._members.values()]

    def _scores(self, fitted: Fitted) -> Metrics:
        """A personal model's picture would show its rare classes, or the rows at its points."""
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
        task = (
            "regression"
            if frame.is_conjugate
            else "preference"
            if frame.has_votes
            else "classification"
        )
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
        assert self._restore is not None
        self._members[member] = self._restore(member, state)
