"""The gate: an action is taken alone only near a state in which the mentor took it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.agents.mentor.neighbours import Neighbours, reach_of
from trl_unlearn.core.answers import Answers
from trl_unlearn.core.interfaces import ASK, ActionValues, Array, Policy
from trl_unlearn.core.policy_module import PolicyModule, module_of
from trl_unlearn.core.state import State, as_arrays, as_tensors
from trl_unlearn.ops.asking import Rates
from trl_unlearn.ops.schedules import has_grown

# Distances are fitted again whenever the steps have grown by this factor.
REFIT_GROWTH = 1.25

# From each member's remembered observations to its metric.
FitMetrics = Callable[[Sequence[Array]], Sequence[Array]]


class Gate:
    """Allows a discrete action within `radius` of a remembered observation with that action.

    Distances are those between `observation @ metric`, without any appended action mask.
    """

    def __init__(self, observations: Array, actions: Array, metric: Array, radius: float) -> None:
        self.reset(observations, actions, metric, radius)

    def reset(self, observations: Array, actions: Array, metric: Array, radius: float) -> None:
        """Replace everything that the gate remembers, and its distance."""
        self.metric, self.radius = metric, radius
        points = observations @ metric
        self._by_action = {int(a): Neighbours(points[actions == a]) for a in np.unique(actions)}

    def remember(self, observation: Array, action: int) -> None:
        point = observation @ self.metric
        if action in self._by_action:
            self._by_action[action].add(point)
        else:
            self._by_action[action] = Neighbours(point[None])

    def remembered(self) -> tuple[Array, Array]:
        """Return the points that distances are measured to, and the action at each."""
        points = [known.points for known in self._by_action.values()]
        actions = np.array(list(self._by_action), np.int64).repeat([len(own) for own in points])
        return np.vstack([np.empty((0, self.metric.shape[1])), *points]), actions

    def allows(self, observation: Array, action: int) -> bool:
        known = self._by_action.get(action)
        if known is None or not np.isfinite(observation).all():
            return False
        return known.has_within(observation[: len(self.metric)] @ self.metric, self.radius)


class GatedPolicy:
    """Wraps a policy, whose action becomes `ASK` where its member's gate does not allow it.

    With `substitutes`, a policy that has action values takes its best allowed action instead.
    """

    def __init__(self, policy: Policy, gates: Sequence[Gate], substitutes: bool) -> None:
        self.policy, self.gates, self.substitutes = policy, gates, substitutes
        self._values = action_values(policy) if substitutes else None

    def act(self, observations: Array, step: int = 0) -> Array:
        return self.screen(observations, self.policy.act(observations, step))

    def screen(self, observations: Array, proposed: Array) -> Array:
        """Return the proposed actions, with a substitute or `ASK` for each that is not allowed."""
        actions, q_values = proposed.copy(), None
        for member, gate in enumerate(self.gates):
            for at, action in enumerate(proposed[member].tolist()):
                if gate.allows(seen := observations[member, at], action):
                    continue
                if self._values and q_values is None:
                    q_values = self._values.q_values(observations)
                others = () if q_values is None else _best_first(q_values[member, at])
                allowed = (each for each in others if each != action and gate.allows(seen, each))
                actions[member, at] = next(allowed, ASK)
        return actions

    def module(self) -> PolicyModule:
        return GatedModule(module_of(self.policy), self.gates[0], self.substitutes)


def _best_first(q_values: Array) -> list[int]:
    """Rank the actions by value, leaving out the illegal ones, whose value is -inf."""
    ranking = np.argsort(-q_values, kind="stable")
    legal: list[int] = ranking[q_values[ranking] != -np.inf].tolist()
    return legal


class GatedModule(PolicyModule):
    """One member's `GatedPolicy` in torch. Where it asks, the action is the policy's own guess."""

    can_ask = True

    def __init__(self, policy: PolicyModule, gate: Gate, substitutes: bool) -> None:
        super().__init__()
        self.policy, self.horizon, self._substitutes = policy, policy.horizon, substitutes
        points, taken = gate.remembered()
        self.metric = nn.Buffer(torch.tensor(gate.metric))
        self.points, self.taken = nn.Buffer(torch.tensor(points)), nn.Buffer(torch.tensor(taken))
        # A tensor, since ONNX would round a plain number to float32.
        self.limit = nn.Buffer(torch.tensor(reach_of(gate.radius) ** 2, dtype=torch.float64))

    def forward(self, rows: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        if not len(self.points):
            return self.policy(rows, step), torch.ones_like(rows[:, 0], dtype=torch.bool)
        # Not expanded: categories lie so far apart that the squares would cancel.
        gaps = (rows[:, : len(self.metric)].double() @ self.metric)[:, None] - self.points
        is_near = (gaps * gaps).sum(-1) < self.limit
        if not self._substitutes:
            action = self.policy(rows, step)
            return action, ~(is_near & (self.taken == action[:, None])).any(1)
        q_values = self.policy.q_values(rows, step)
        actions = torch.arange(q_values.shape[1], device=rows.device)
        allowed = is_near.float() @ (self.taken[:, None] == actions).float() > 0
        allowed = allowed & (q_values != -math.inf)
        ask = ~allowed.any(1)
        return q_values.where(allowed | ask[:, None], -math.inf).argmax(1), ask


def action_values(policy: Policy) -> ActionValues | None:
    """Return the policy under any gate, if it has action values."""
    inner = policy.policy if isinstance(policy, GatedPolicy) else policy
    return inner if isinstance(inner, ActionValues) else None


class GateKeeper:
    """Keeps each member's gate up to date with its answers.

    Without `remembers_checks`, as in Plaut et al., only the answers that the gate asked for count.
    """

    def __init__(
        self,
        answers: Sequence[Answers],
        fit_metrics: FitMetrics,
        rates: Rates,
        remembers_checks: bool,
    ) -> None:
        self._answers, self._fit_metrics, self._rates = answers, fit_metrics, rates
        self._remembers_checks, self._heard = remembers_checks, [0] * len(answers)
        size = answers[0]["observation"].shape[1]
        self.gates = [Gate(*self._remembered(at), np.eye(size), 0.0) for at in range(len(answers))]

    def _remembered(self, member: int, since: int = 0) -> tuple[Array, Array]:
        answers = self._answers[member]
        counts = answers["is_unfamiliar"][since:] | self._remembers_checks
        return answers["observation"][since:][counts], answers["action"][since:][counts]

    def _rebuild(self, member: int, metric: Array, radius: float) -> None:
        self.gates[member].reset(*self._remembered(member), metric, radius)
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
                    gate.remember(row, int(action))
                self._heard[member] = len(answers)
        return {}

    def model(self, member: int) -> State:
        """Return the arguments of the member's `Gate`, for the model file."""
        observations, actions = self._remembered(member)
        remembered = as_tensors({"observations": observations, "actions": actions})
        return remembered | self.member_state(member)

    def member_state(self, member: int) -> State:
        gate = self.gates[member]
        return as_tensors({"metric": gate.metric, "radius": np.array(gate.radius, float)})

    def load_member_state(self, member: int, state: State) -> None:
        self._rebuild(member, as_arrays(state)["metric"], float(state["radius"]))
