"""Chooses which weights go into the model file."""

import copy
from collections.abc import Callable, Sequence

from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Evaluator, Metrics, Weights
from trl_unlearn.core.spaces import layout
from trl_unlearn.core.state import State


class ModelSelection:
    """Keeps the latest weights or, with `keep_best`, those with the best evaluation return so far.

    A tie goes to the later weights, which have seen more data. `extras` gives what else a member's
    model file holds, such as its gate.
    """

    def __init__(
        self,
        learner: Weights,
        description: State,
        keep_best: bool,
        extras: Callable[[int], State] = lambda _member: {},
    ) -> None:
        self._extras = extras
        self._learner, self._description, self._keep_best = learner, description, keep_best
        self._best: dict[int, State] = {}

    def evaluate(self, step: int, members: int, evaluators: Sequence[Evaluator]) -> list[Metrics]:
        metrics = [Metrics() for _ in range(members)]
        try:
            for evaluator in evaluators:
                for member, more in zip(metrics, evaluator(), strict=True):
                    member.update(more)
        except RunError as error:
            raise type(error)(f"at step {step}, {error}") from error
        self._consider(step, metrics)
        return metrics

    def _consider(self, step: int, evaluations: Sequence[Metrics]) -> None:
        if not self._keep_best:
            return
        for member, metrics in enumerate(evaluations):
            score = metrics.scalars["eval/return"]
            if not self._best.get(member) or score >= self._best[member]["return"]:
                weights = {
                    name: view.clone() for name, view in self._learner.weights(member).items()
                }
                self._best[member] = {"return": score, "step": step, "weights": weights}
            metrics.scalars["eval/best_return"] = self._best[member]["return"]

    def model(self, step: int, member: int) -> State:
        chosen = self._best.get(member) or {"step": step, "weights": self._learner.weights(member)}
        selected = {"step": chosen["step"], "weights": chosen["weights"]}
        return self._description | selected | self._extras(member)

    def member_state(self, member: int) -> State:
        return {"spaces": self._description["spaces"], "best": self._best.get(member, {})}

    def load_member_state(self, member: int, state: State) -> None:
        if not _may_continue(state["spaces"], self._description["spaces"]):
            raise UserError("the environment's spaces are not those that the run began with")
        # A copy, since loaded tensors keep their file on the disk after it is replaced.
        self._best[member] = copy.deepcopy(state["best"])


def _may_continue(saved: State, spaces: State) -> bool:
    """Compare the spaces. Only the actions' bounds count, since a policy may be scaled to them."""
    return bool(layout(saved) == layout(spaces) and saved["actions"] == spaces["actions"])
