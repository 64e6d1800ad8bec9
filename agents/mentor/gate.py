"""The gate: an action is taken alone only near a state in which the mentor took it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.agents.mentor.memory import NearActions, SameActions, Values
from trl_unlearn.agents.mentor.neighbours import reach_of
from trl_unlearn.core.answers import Answers, ask_among
from trl_unlearn.core.interfaces import ActionValues, Array, Policy
from trl_unlearn.core.policy_module import PolicyModule, module_of
from trl_unlearn.core.state import State, as_arrays, as_tensors
from trl_unlearn.ops.asking import Rates
from trl_unlearn.ops.schedules import has_grown

# Distances are fitted again whenever the steps have grown by this factor.
REFIT_GROWTH = 1.25

# From each member's remembered observations to its metric.
FitMetrics = Callable[[Sequence[Array]], Sequence[Array]]


class Gate:
    """Allows an action within `radius` of a remembered observation with that action.

    Distances are those between `observation @ metric`, without any appended action mask.
    Continuous actions need `near_actions`, the `share` and the `ranges` of `NearActions`.
    """

    def __init__(
        self,
        observations: Array,
        actions: Array,
        metric: Array,
        radius: float,
        near_actions: State | None = None,
    ) -> None:
        self.reset(observations, actions, metric, radius, near_actions)

    def reset(
        self,
        observations: Array,
        actions: Array,
        metric: Array,
        radius: float,
        near_actions: State | None = None,
    ) -> None:
        """Replace everything that the gate remembers, and its distance."""
        self.metric, self.radius = metric, radius
        known = observations @ metric, actions
        self.memory = NearActions(*known, **near_actions) if near_actions else SameActions(*known)

    def remember(self, observation: Array, action: Any) -> None:
        self.memory.add(observation @ self.metric, action)

    def allows(self, observation: Array, action: Any) -> bool:
        point = self._point(observation)
        return point is not None and self.memory.allows(point, self.radius, action)

    def substitute(self, observation: Array, action: Any, values: Values) -> Any:
        """Return the allowed action that best stands in for this one, or None if there is none."""
        point = self._point(observation)
        return None if point is None else self.memory.substitute(point, self.radius, action, values)

    def _point(self, observation: Array) -> Array | None:
        is_finite = np.isfinite(observation).all()
        return observation[: len(self.metric)] @ self.metric if is_finite else None


class GatedPolicy:
    """Wraps a policy, which asks where its member's gate does not allow its action: see `is_ask`.

    With `substitutes` it takes an allowed action instead, if there is one. That is the nearest of
    continuous actions, and the best of discrete ones, for which the policy needs action values.
    """

    def __init__(self, policy: Policy, gates: Sequence[Gate], substitutes: bool) -> None:
        self.policy, self.gates, self._values = policy, gates, action_values(policy)
        lacks_values = gates[0].memory.substitutes_by_value and self._values is None
        self.substitutes = substitutes and not lacks_values

    def act(self, observations: Array, step: int = 0) -> Array:
        return self.screen(observations, self.policy.act(observations, step))

    def screen(self, observations: Array, proposed: Array) -> Array:
        """Return the proposed actions, with a substitute or an ask for each that is not allowed."""
        actions, q_values = proposed.copy(), None

        def values_at(member: int, at: int) -> Array:
            nonlocal q_values
            if q_values is None:
                assert self._values is not None
                q_values = self._values.q_values(observations)
            own: Array = q_values[member, at]
            return own

        for member, gate in enumerate(self.gates):
            for at, action in enumerate(proposed[member].tolist()):
                if gate.allows(seen := observations[member, at], action):
                    continue
                values = functools.partial(values_at, member, at)
                other = gate.substitute(seen, action, values) if self.substitutes else None
                actions[member, at] = ask_among(actions) if other is None else other
        return actions

    def module(self) -> PolicyModule:
        return GatedModule(module_of(self.policy), self.gates[0], self.substitutes)


class GatedModule(PolicyModule):
    """One member's `GatedPolicy` in torch. Where it asks, the action is the policy's own guess."""

    can_ask = True

    def __init__(self, policy: PolicyModule, gate: Gate, substitutes: bool) -> None:
        super().__init__()
        self.policy, self.horizon = policy, policy.horizon
        self.metric = nn.Buffer(torch.tensor(gate.metric))
        self.points = nn.Buffer(torch.tensor(gate.memory.points))
        self.memory = gate.memory.module(substitutes)
        # A tensor, since ONNX would round a plain number to float32.
        self.limit = nn.Buffer(torch.tensor(reach_of(gate.radius) ** 2, dtype=torch.float64))

    def forward(self, rows: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        if not len(self.points):
            return self.policy(rows, step), torch.ones_like(rows[:, 0], dtype=torch.bool)
        # Not expanded: categories lie so far apart that the squares would cancel.
        gaps = (rows[:, : len(self.metric)].double() @ self.metric)[:, None] - self.points
        action, ask = self.memory(self.policy, rows, step, (gaps * gaps).sum(-1) < self.limit)
        return action, ask


def action_values(policy: Policy) -> ActionValues | None:
    """Return the policy under any gate, if it has action values."""
    inner = policy.policy if isinstance(policy, GatedPolicy) else policy
    return inner if isinstance(inner, ActionValues) else None


class GateKeeper:
    """Keeps each member's gate up to date with its answers.

    Without `remembers_checks`, as in Plaut et al., only the answers that the gate asked for count.
    `of_actions` has any further arguments of each `Gate`.
    """

    def __init__(
        self,
        answers: Sequence[Answers],
        fit_metrics: FitMetrics,
        rates: Rates,
        remembers_checks: bool,
        of_actions: State,
    ) -> None:
        self._answers, self._fit_metrics, self._rates = answers, fit_metrics, rates
        self._remembers_checks, self._heard = remembers_checks, [0] * len(answers)
        self._of_actions, metric = of_actions, np.eye(answers[0]["observation"].shape[1])
        self.gates = [
            Gate(*self._remembered(at), metric, 0.0, **of_actions) for at in range(len(answers))
        ]

    def _remembered(self, member: int, since: int = 0) -> tuple[Array, Array]:
        answers = self._answers[member]
        counts = answers["is_unfamiliar"][since:] | self._remembers_checks
        return answers["observation"][since:][counts], answers["action"][since:][counts]

    def _rebuild(self, member: int, metric: Array, radius: float) -> None:
        self.gates[member].reset(*self._remembered(member), metric, radius, **self._of_actions)
        self._heard[member] = len(self._answers[member])

    def catch_up(self, step: int) -> dict[str, Array]:
        members, radius = range(len(self.gates)), self._rates.radius(step)
        if has_grown(max(step - 1, 0), step, REFIT_GROWTH):
            metrics = self._fit_metrics([self._remembered(member)[0] for member in members])
            for member, metric in enumerate(metrics):
                self._rebuild(member, metric, radius)
        for member, (gate, answers) in enumerate(zip(self.gates, self._answers, strict=True)):
            gate.radius = radius
            if self._heard[member] < len(answers):
                for row, action in zip(*self._remembered(member, self._heard[member]), strict=True):
                    gate.remember(row, action)
                self._heard[member] = len(answers)
        return {}

    def model(self, member: int) -> State:
        """Return the arguments of the member's `Gate`, for the model file."""
        observations, actions = self._remembered(member)
        remembered = as_tensors({"observations": observations, "actions": actions})
        return remembered | self.member_state(member) | as_tensors(self._of_actions)

    def member_state(self, member: int) -> State:
        gate = self.gates[member]
        return as_tensors({"metric": gate.metric, "radius": np.array(gate.radius, float)})

    def load_member_state(self, member: int, state: State) -> None:
        self._rebuild(member, as_arrays(state)["metric"], float(state["radius"]))
