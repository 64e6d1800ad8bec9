"""Evaluates an agent as it trains, and chooses which weights go into the model file."""

import copy
from collections.abc import Callable, Sequence

import numpy as np

from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Evaluator, Metrics, Weights
from trl_unlearn.core.spaces import layout
from trl_unlearn.core.state import State


def standard_error_of_lead(returns: Sequence[float], others: Sequence[float]) -> float:
    """Return the standard error of one policy's mean lead over another, in the same episodes."""
    if len(others) < 2 or len(returns) != len(others):
        return 0.0
    return float(np.subtract(returns, others).std(ddof=1) / np.sqrt(len(others)))


class ModelSelection:
    """Keeps the latest weights or, with `keep_best`, those with the best evaluation return so far.

    A tie goes to the later weights, which have seen more data. `extras` gives what else a member's
    model file holds, such as its gate. `measure` names the return that decides, under `eval/`.
    If it `favours_start`, step 0's weights stay until others lead them by a standard error.
    """

    def __init__(
        self,
        learner: Weights,
        description: State,
        members: int,
        evaluators: Sequence[Evaluator] = (),
        keep_best: bool = False,
        extras: Callable[[int], State] = lambda _member: {},
        measure: str = "return",
        favours_start: bool = False,
    ) -> None:
        self._measure, self._favours_start = measure, favours_start
        self._members, self._evaluators, self._extras = members, evaluators, extras
        self._learner, self._description, self._keep_best = learner, description, keep_best
        self._best: dict[int, State] = {}

    def evaluate(self, step: int, is_trained: bool = True) -> list[Metrics]:
        """Evaluate every member. Untrained weights are never the best: their score is luck."""
        metrics = [Metrics() for _ in range(self._members)]
        try:
            for evaluator in self._evaluators:
                for member, more in zip(metrics, evaluator(), strict=True):
                    member.update(more)
        except RunError as error:
            raise type(error)(f"at step {step}, {error}") from error
        if self._keep_best and is_trained:
            self._keep_if_best(step, metrics)
        return metrics

    def _keep_if_best(self, step: int, evaluations: Sequence[Metrics]) -> None:
        for member, metrics in enumerate(evaluations):
            if (score := metrics.scalars.get(f"eval/{self._measure}")) is None:
                continue
            if step == 0 and metrics.scalars.get("eval/query_rate"):
                continue  # That is the mentor's return, since an untrained agent always asks.
            best = self._best.get(member, {})
            margin = standard_error_of_lead(metrics.returns, best.get("returns", ()))
            if not best or score >= best["return"] + margin:
                views = self._learner.weights(member)
                weights = {name: view.clone() for name, view in views.items()}
                self._best[member] = {"return": score, "step": step, "weights": weights}
                if step == 0 and self._favours_start:
                    self._best[member]["returns"] = metrics.returns
            metrics.scalars[f"eval/best_{self._measure}"] = self._best[member]["return"]

    def model(self, step: int, member: int) -> State:
        chosen = self._best.get(member) or {"step": step, "weights": self._learner.weights(member)}
        selected = {"step": chosen["step"], "weights": chosen["weights"]}
        return self._description | selected | self._extras(member)

    def member_state(self, member: int) -> State:
        return {"spaces": self._description["spaces"], "best": self._best.get(member, {})}

    def load_member_state(self, member: int, state: State) -> None:
        saved, spaces = state["spaces"], self._description["spaces"]
        # Only the actions' bounds count, since a policy may be scaled to them.
        if layout(saved) != layout(spaces) or saved["actions"] != spaces["actions"]:
            raise UserError("the environment's spaces are not those that the run began with")
        # A copy, since loaded tensors keep their file on the disk after it is replaced.
        self._best[member] = copy.deepcopy(state["best"])
