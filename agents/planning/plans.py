"""A planner's Q, as a weighted sum of fitted stages, and the policy that acts on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.agents.planning.bases import RidgeBasis
from trl_unlearn.core.interfaces import ActionValues, Array
from trl_unlearn.core.policy_module import PolicyModule
from trl_unlearn.core.state import State
from trl_unlearn.ops.ridge import RidgeDesign


class Stage(NamedTuple):
    """One regression. `rows` is the number of a source, or else "target" or "pooled".

    A bonus that `is_relative` is in units of the plan's `reward_size`.
    """

    expert: int
    rows: int | str
    basis: str
    ridge: float
    bonus: float
    is_relative: bool = False


@dataclass(frozen=True)
class PlanSpec:
    """The bases and stages of a plan, and how to evaluate one.

    An expert's stages follow one another, each fitted to the residual of those before it.
    A plan has `bases`, `trust`, and each stage's coefficients under `greedy`. With a bonus it also
    has them under `hopeful`, with the `inverse` that each stage's width comes from.
    `has_units` says that some entry of a state is a number whose units must not matter.
    """

    bases: Mapping[str, RidgeBasis]
    stages: Mapping[str, Stage]
    actions: int
    has_units: bool

    @property
    def experts(self) -> int:
        return 1 + max(stage.expert for stage in self.stages.values())

    def designs(self, fitted: State, states: Array) -> dict[str, RidgeDesign]:
        return {name: basis.design(fitted[name], states) for name, basis in self.bases.items()}

    def predict(self, name: str, designs: Mapping[str, RidgeDesign], fit: State) -> Array:
        detail = designs[self.stages[name].basis].predict(fit["detail"])
        fitted: Array = designs["trend"].predict(fit["trend"]) + detail
        return fitted

    def expert_q(self, designs: Mapping[str, RidgeDesign], fits: State) -> Array:
        """Return each expert's Q, `[states, actions, experts]`."""
        totals: State = {}
        for name, stage in self.stages.items():
            own = self.predict(name, designs, fits[name])
            totals[str(stage.expert)] = totals.get(str(stage.expert), 0.0) + own
        return np.stack(list(totals.values()), -1)

    def bonus(self, designs: Mapping[str, RidgeDesign], plan: State) -> Array | float:
        total: Array | float = 0.0
        for name, inverse in plan["inverse"].items():
            stage = self.stages[name]
            width = designs[stage.basis].width(inverse, stage.ridge)
            unit = plan["reward_size"] if stage.is_relative else 1.0
            total = total + plan["trust"][stage.expert] * stage.bonus * width * unit
        return total

    def q_values(self, plan: State, states: Array, optimistic: bool) -> Array:
        if not plan:
            return np.zeros((len(states), self.actions))
        designs = self.designs(plan["bases"], states)
        if optimistic and "hopeful" in plan:
            q = self.expert_q(designs, plan["hopeful"]) @ plan["trust"]
            return np.asarray(q + self.bonus(designs, plan))
        return np.asarray(self.expert_q(designs, plan["greedy"]) @ plan["trust"])


class PlanPolicy(ActionValues):
    """Greedy on each member's plan, which may change. If `optimistic`, it adds the bonus."""

    def __init__(self, spec: PlanSpec, plans: Sequence[State], optimistic: bool) -> None:
        self.spec, self.plans, self._optimistic = spec, plans, optimistic

    def q_values(self, observations: Array, step: int = 0) -> Array:
        paired = zip(self.plans, observations, strict=True)
        return np.stack([self.spec.q_values(*own, self._optimistic) for own in paired])

    def module(self) -> PolicyModule:
        (plan,) = self.plans
        return PlanModule(self.spec, plan)


class PlanModule(PolicyModule):
    """One member's greedy plan in torch. Q is linear, so each basis has one term."""

    def __init__(self, spec: PlanSpec, plan: State) -> None:
        super().__init__()
        self._actions, totals = spec.actions, State()
        for name, fit in plan.get("greedy", {}).items():
            stage = spec.stages[name]
            for basis, own in (("trend", fit["trend"]), (stage.basis, fit["detail"])):
                totals[basis] = totals.get(basis, 0) + plan["trust"][stage.expert] * own
        self.terms = nn.ModuleList(
            _Term(spec.bases[basis], plan["bases"][basis] | {"coefficients": total})
            for basis, total in totals.items()
        )

    def q_values(self, rows: Tensor, step: Tensor) -> Tensor:
        zeros = rows.new_zeros(rows.shape[0], self._actions, dtype=torch.float64)
        return sum((term(rows) for term in self.terms), zeros)


class _Term(nn.Module):
    def __init__(self, basis: RidgeBasis, fitted: dict[str, Array]) -> None:
        super().__init__()
        self.basis, self._names = basis, list(fitted)
        for name, array in fitted.items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, rows: Tensor) -> Tensor:
        return self.basis.torch_predict({name: getattr(self, name) for name in self._names}, rows)
