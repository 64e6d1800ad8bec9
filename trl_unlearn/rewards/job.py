"""The job of fitting reward models to fixed pairs, one for each seed."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from trl_unlearn.core.errors import RunError
from trl_unlearn.core.interfaces import Array, Metrics
from trl_unlearn.core.state import State
from trl_unlearn.rewards.learner import RewardLearner


class RewardJob:
    """Trains one reward model for each seed, in lockstep.

    `build` makes the learners, and `held_out` gives a scorer's metrics at a step. `description`
    goes in the model file, and `counts` in the summary. `statement` gives the claim of privacy at
    a step, for both.
    """

    def __init__(
        self,
        build: Callable[[], Sequence[RewardLearner]],
        held_out: Callable[[nn.Module, int], dict[str, float]] | None,
        description: State,
        counts: State,
        statement: Callable[[int], State],
    ) -> None:
        self.step = 0
        self._build, self._learners, self._held_out = build, build(), held_out
        self._description, self._counts, self._statement = description, counts, statement
        self._losses: list[list[float]] = [[] for _ in self._learners]

    def rebuild(self) -> None:
        """Make the learners again as they stand, once their pairs' features have been computed."""
        old, self._learners = self._learners, self._build()
        for learner, before in zip(self._learners, old, strict=True):
            learner.load_state(before.state())

    def advance(self, limit: int) -> None:
        for learner, losses in zip(self._learners, self._losses, strict=True):
            if self.step >= learner.plan.steps:
                raise RunError("the privacy budget is spent")
            if (loss := learner.update(self.step)) is not None:
                if not math.isfinite(loss):
                    raise RunError(
                        f"at step {self.step + 1}, train/loss is not finite; a lower lr may help"
                    )
                losses.append(loss)
        self.step += 1

    def help_with(self, order: Array) -> None:
        """Do this process's share of a step that the leading process is taking."""
        if not any(learner.helps_with(order) for learner in self._learners):
            raise RunError("the processes of this launch differ in their seeds, data or privacy")

    def take_metrics(self) -> list[Metrics]:
        metrics = [Metrics() for _ in self._learners]
        for own, learner, losses in zip(metrics, self._learners, self._losses, strict=True):
            if learner.plan.is_private:
                own.scalars["privacy/epsilon"] = learner.plan.spent(self.step)
            elif losses:
                own.scalars["train/loss"] = sum(losses) / len(losses)
            losses.clear()
        return metrics

    def evaluate(self) -> list[Metrics]:
        assert self._held_out is not None
        return [Metrics(self._held_out(learner.scorer, self.step)) for learner in self._learners]

    def _sound_weights(self, member: int) -> dict[str, Tensor]:
        weights = self._learners[member].weights()
        if not all(each.cpu().isfinite().all() for each in weights.values()):
            raise RunError(f"at step {self.step}, the weights are not finite; a lower lr may help")
        return weights

    def model(self, member: int) -> State:
        privacy, weights = self.facts(member)["privacy"], self._sound_weights(member)
        return self._description | {"step": self.step, "privacy": privacy, "weights": weights}

    def facts(self, member: int) -> State:
        return {"privacy": self._statement(self.step), "data": self._counts}

    def member_state(self, member: int) -> State:
        return self._learners[member].state() | {"losses": self._losses[member]}

    def load_member_state(self, member: int, state: State) -> None:
        self._learners[member].load_state(state)
        self._losses[member] = state["losses"]
