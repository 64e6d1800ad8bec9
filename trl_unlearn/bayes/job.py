"""The job of fitting Bayesian models, one for each seed, or of writing down one that forgot."""

import math
from collections.abc import Callable, Sequence

from trl_unlearn.bayes.learner import Learner
from trl_unlearn.bayes.models import Model
from trl_unlearn.bayes.unlearning import Unlearned
from trl_unlearn.core.interfaces import Readings
from trl_unlearn.core.state import State


class BayesJob:
    """`members` is empty if they are to come from checkpoints, through `restore`.

    `measure` gets a model, and whether it is the last. `rows` identifies the training rows.
    """

    def __init__(
        self,
        members: Sequence[Learner | Unlearned],
        steps: int,
        measure: Callable[[Model, bool], Readings],
        counts: State,
        restore: Callable[[int, State], Learner | Unlearned] | None = None,
        rows: str = "",
    ) -> None:
        self.step = 0
        self._converged_at: int | None = None
        self._members, self._steps = dict(enumerate(members)), steps
        self._measure, self._counts, self._restore, self._rows = measure, counts, restore, rows

    def advance(self, limit: int) -> None:
        learners = (each for each in self._members.values() if isinstance(each, Learner))
        unfinished = [each for each in learners if not each.fit.is_done]
        for learner in unfinished:
            learner.step()
        if not unfinished:
            self._converged_at = self.step + 1
        self.step = self.step + 1 if unfinished else self._steps

    def _placed(self, readings: Readings, member: Learner | Unlearned) -> Readings:
        """Last values go where the fit ended. At `steps`, they would squash each curve."""
        if (step := self._converged_at) is None:
            return readings
        if isinstance(member, Unlearned):
            step = max([step, *map(len, member.curves.values())])
        last = {tag: [math.nan] * (step - 1) + [value] for tag, value in readings.scalars.items()}
        return Readings({}, readings.images, last | readings.series)

    def take_readings(self) -> list[Readings]:
        readings = [Readings() for _ in self._members]
        for own, member in zip(readings, self._members.values(), strict=True):
            if math.isfinite(elbo := member.fitted.elbo):
                own.scalars["train/elbo"] = elbo
            if isinstance(member, Unlearned):
                own.series |= member.curves
        return list(map(self._placed, readings, self._members.values()))

    def evaluate(self) -> list[Readings]:
        return [
            self._placed(self._measure(each.fitted.model, self.step == self._steps), each)
            for each in self._members.values()
        ]

    def model(self, member: int) -> State:
        return {"method": "bayes", "step": self.step} | self._members[member].fitted.model.state()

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
