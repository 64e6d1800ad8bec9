"""RWT-Q and OFU-RWT: value iteration in which each backup is RWT's two ridge regressions."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor

from trl_unlearn.agents.planning.plans import PlanSpec
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.masks import legal_actions
from trl_unlearn.core.records import Batch, Steps
from trl_unlearn.core.state import State, as_arrays, as_tensors, flattened
from trl_unlearn.ops.ridge import DenseDesign, Regression, RidgeDesign, Tally, tally
from trl_unlearn.ops.rows import distinct, distinct_by_value
from trl_unlearn.ops.scaling import reward_size

PUBLIC_PARTS = ("bases", "trust", "greedy")


class RidgePlanner:
    """Refits Q to all the steps so far. `trust` weighs the experts until a guard does."""

    def __init__(
        self, spec: PlanSpec, members: int, horizon: int, trust: Array, codec: ObservationCodec
    ) -> None:
        self._spec, self._horizon, self._codec = spec, horizon, codec
        self._trust = np.tile(trust, (members, 1))
        # The order of the states decides the kernel's landmarks, so it must not follow their units.
        self._distinct = distinct_by_value if spec.has_units else distinct
        self.plans = [State() for _ in range(members)]

    def plan(
        self, member: int, target: Steps, sources: Sequence[tuple[Steps, Array]]
    ) -> dict[str, float]:
        """Fit a member's plan to its steps and its sources' weighted ones. Return its metrics."""
        spec = self._spec
        parts: dict[int | str, tuple[Steps, Array]] = {
            "target": (target, np.ones(len(target.action))),
            **dict(enumerate(sources)),
        }
        wanted = {stage.rows for stage in spec.stages.values()}
        states, tallies = _tallies(parts, wanted, self._distinct)
        barred, states = self._barred(states), states[:, : self._codec.size]
        # With appended masks, a state comes once for each mask that it had.
        unique = self._distinct(states)[0] if self._codec.appends_mask else states
        bases = {name: basis.fit(unique) for name, basis in spec.bases.items()}
        designs = spec.designs(bases, states)
        trend = designs["trend"]
        assert isinstance(trend, DenseDesign)
        regressions = {
            name: Regression(trend, designs[basis], tallies[rows], spec.actions, ridge)
            for name, (_, rows, basis, ridge, *_) in spec.stages.items()
        }
        rewards = np.concatenate([steps.reward for steps, _ in parts.values()])
        span = float(rewards.min(initial=0)), float(rewards.max(initial=0))

        plan: State = {"bases": bases, "trust": self._trust[member].copy()}
        plan["greedy"], q = self._iterate(designs, regressions, plan["trust"], span, 0.0, barred)
        taken = tallies["target"]
        measured = {"train/q_value": _mean_over(taken, q)}
        if "correction" in plan["greedy"]:
            correction = spec.predict("correction", designs, plan["greedy"]["correction"])
            measured["train/correction_size"] = _mean_over(taken, np.square(correction)) ** 0.5
        if with_bonus := [name for name, stage in spec.stages.items() if stage.bonus]:
            plan["inverse"] = {name: regressions[name].inverse for name in with_bonus}
            # Until a reward is paid the values are all bonus, and any size acts alike.
            plan["reward_size"] = np.array(
                reward_size(target.reward) or reward_size(rewards) or 1.0
            )
            bonus = np.asarray(spec.bonus(designs, plan))
            plan["hopeful"], _ = self._iterate(
                designs, regressions, plan["trust"], span, bonus, barred
            )
            measured["train/bonus"] = _mean_over(taken, bonus)
        self.plans[member] = plan
        return measured

    def _barred(self, rows: Array) -> Array | None:
        """Return whether each action is illegal in each row, in a task with masks."""
        mask = self._codec.mask
        return None if mask is None else ~legal_actions(rows[:, mask])

    def _iterate(
        self,
        designs: Mapping[str, RidgeDesign],
        regressions: Mapping[str, Regression],
        trust: Array,
        span: tuple[float, float],
        bonus: Array | float,
        barred: Array | None,
    ) -> tuple[State, Array]:
        """Return the fits and Q after `horizon` backups. Each stage takes V from the summed Q."""
        spec, fits = self._spec, State()
        value = np.zeros(next(iter(regressions.values())).rows.moves.shape[1])
        least, most = span[0], span[1] + np.max(bonus)
        for left in range(1, self._horizon + 1):
            experts = np.zeros((len(trust), len(value), spec.actions))
            for name, stage in spec.stages.items():
                rows, so_far = regressions[name].rows, experts[stage.expert]
                sums = rows.target_sums(value) - rows.weight * so_far[rows.state, rows.action]
                fits[name] = regressions[name].fit(sums)
                so_far += spec.predict(name, designs, fits[name])
            q = np.tensordot(trust, experts, 1) + bonus
            # A fit may overshoot, and backups would compound that.
            value = _best_values(q, barred).clip(left * least, left * most)
        return fits, q

    def errors(self, rows: Batch) -> Array:
        found = np.zeros((*rows.action.shape, self._spec.experts))
        for own, plan, whole in zip(found, self.plans, rows.by_member(), strict=True):
            if plan:
                steps = whole.without_masks(self._codec.size)
                designs = self._spec.designs(plan["bases"], steps.observation)
                q = self._spec.expert_q(designs, plan["greedy"])
                next_q = self._spec.q_values(plan, steps.next_observation, False)
                value = _best_values(next_q, self._barred(whole.next_observation))
                td_targets = steps.reward + steps.discount * value
                own[:] = q[np.arange(len(q)), steps.action] - td_targets[:, None]
        return found

    def trust(self, weights: Array) -> None:
        self._trust[:] = weights

    def weights(self, member: int) -> dict[str, Tensor]:
        plan = self.plans[member]
        return flattened(as_tensors({name: plan[name] for name in PUBLIC_PARTS if name in plan}))

    def member_state(self, member: int) -> State:
        return as_tensors(self.plans[member])

    def load_member_state(self, member: int, state: State) -> None:
        self.plans[member] = as_arrays(state)


def _best_values(q: Array, barred: Array | None) -> Array:
    values: Array = (q if barred is None else np.where(barred, -np.inf, q)).max(1)
    return values


def _tallies(
    parts: dict[int | str, tuple[Steps, Array]],
    wanted: set[int | str],
    find_distinct: Callable[[Array], tuple[Array, Array]],
) -> tuple[Array, dict[int | str, Tally]]:
    """Return the distinct states, and a tally for the target and for each wanted part."""
    joined = Steps(*map(np.concatenate, zip(*(steps for steps, _ in parts.values()), strict=True)))
    states, which = find_distinct(np.concatenate([joined.observation, joined.next_observation]))
    left, reached = np.split(which, 2)
    weight = np.concatenate([weights for _, weights in parts.values()])
    ends = np.cumsum([0, *(len(weights) for _, weights in parts.values())])
    spans = {name: slice(*ends[at : at + 2]) for at, name in enumerate(parts)}
    spans["pooled"] = slice(None)

    def of(rows: slice) -> Tally:
        _, action, reward, discount, _ = joined.at(rows)
        return tally(left[rows], action, reward, discount, reached[rows], weight[rows], len(states))

    return states, {name: of(spans[name]) for name in {"target", *wanted}}


def _mean_over(rows: Tally, table: Array) -> float:
    return float(np.average(table[rows.state, rows.action], weights=rows.weight))
