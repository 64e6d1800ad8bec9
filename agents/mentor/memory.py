"""What a gate remembers, and when an action counts as one that the mentor took.

`SameActions` is for discrete actions, and `NearActions` for continuous ones. A point is an
observation in the gate's metric. Each has a torch form, for one batch of rows.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.agents.mentor.neighbours import Neighbours
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.policy_module import PolicyModule
from trl_unlearn.ops.asking import action_box

# Gives the policy's value of each discrete action in one state.
Values = Callable[[], Array]


class SameActions:
    """A discrete action is familiar near a point at which the mentor took that very action."""

    substitutes_by_value = True

    def __init__(self, points: Array, actions: Array) -> None:
        self._size = points.shape[1]
        self._by_action = {int(a): Neighbours(points[actions == a]) for a in np.unique(actions)}

    def add(self, point: Array, action: Any) -> None:
        if (index := int(action)) in self._by_action:
            self._by_action[index].add(point)
        else:
            self._by_action[index] = Neighbours(point[None])

    @property
    def points(self) -> Array:
        each = (known.points for known in self._by_action.values())
        return np.vstack([np.empty((0, self._size)), *each])

    def allows(self, point: Array, radius: float, action: Any) -> bool:
        known = self._by_action.get(action)
        return known is not None and known.has_within(point, radius)

    def substitute(self, point: Array, radius: float, action: Any, values: Values) -> Any:
        """Return the familiar action of the highest value, or None."""
        others = (each for each in _best_first(values()) if each != action)
        return next((each for each in others if self.allows(point, radius, each)), None)

    def module(self, substitutes: bool) -> nn.Module:
        counts = [len(known.points) for known in self._by_action.values()]
        return _SameModule(np.array(list(self._by_action), np.int64).repeat(counts), substitutes)


def _best_first(q_values: Array) -> list[int]:
    """Rank the actions by value, leaving out the illegal ones, whose value is -inf."""
    ranking = np.argsort(-q_values, kind="stable")
    legal: list[int] = ranking[q_values[ranking] != -np.inf].tolist()
    return legal


class _SameModule(nn.Module):
    """Returns `(action, ask)`, given which points are near each row: `[rows, points]`."""

    def __init__(self, taken: Array, substitutes: bool) -> None:
        super().__init__()
        self.taken, self._substitutes = nn.Buffer(torch.tensor(taken)), substitutes

    def forward(
        self, policy: PolicyModule, rows: Tensor, step: Tensor, is_near: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not self._substitutes:
            action = policy(rows, step)
            return action, ~(is_near & (self.taken == action[:, None])).any(1)
        q_values = policy.q_values(rows, step)
        actions = torch.arange(q_values.shape[1], device=rows.device)
        allowed = is_near.float() @ (self.taken[:, None] == actions).float() > 0
        allowed = allowed & (q_values != -math.inf)
        ask = ~allowed.any(1)
        return q_values.where(allowed | ask[:, None], -math.inf).argmax(1), ask


class NearActions:
    """A continuous action is familiar if one answer is near both in its point and in its action.

    Near in action means that no entry differs by more than the `share` of that entry's range.
    """

    substitutes_by_value = False

    def __init__(self, points: Array, actions: Array, share: Array, ranges: Array) -> None:
        self._known, self._count = Neighbours(points), len(points)
        self._margins, self._units = share * ranges, np.where(ranges > 0, ranges, 1.0)
        # The low and the high corner of what each answer vouches for, `[answers, 2, entries]`.
        self._boxes = action_box(actions, self._margins)

    def add(self, point: Array, action: Any) -> None:
        if self._count == len(self._boxes):
            self._boxes = np.resize(self._boxes, (2 * self._count + 1, *self._boxes.shape[1:]))
        self._boxes[self._count] = action_box(np.asarray(action), self._margins)
        self._known.add(point)
        self._count += 1

    @property
    def points(self) -> Array:
        return self._known.points

    def _corners(self, point: Array, radius: float) -> Array:
        return self._boxes[self._known.within(point, radius)].swapaxes(0, 1)

    def allows(self, point: Array, radius: float, action: Any) -> bool:
        low, high = self._corners(point, radius)
        return bool(((low <= action) & (action <= high)).all(1).any())

    def substitute(self, point: Array, radius: float, action: Any, values: Values) -> Any:
        """Return the familiar action that is nearest to this one, or None."""
        low, high = self._corners(point, radius)
        if not len(low) or not np.isfinite(action).all():
            return None
        moved = np.clip(action := np.asarray(action, float), low, high)
        return moved[np.square((moved - action) / self._units).sum(1).argmin()]

    def module(self, substitutes: bool) -> nn.Module:
        return _NearModule(self._boxes[: self._count], self._units, substitutes)


class _NearModule(nn.Module):
    """Returns `(action, ask)`, given which points are near each row: `[rows, points]`."""

    def __init__(self, boxes: Array, units: Array, substitutes: bool) -> None:
        super().__init__()
        self.low, self.high = (nn.Buffer(torch.tensor(boxes[:, at]).double()) for at in (0, 1))
        self.units, self._substitutes = nn.Buffer(torch.tensor(units)), substitutes

    def forward(
        self, policy: PolicyModule, rows: Tensor, step: Tensor, is_near: Tensor
    ) -> tuple[Tensor, Tensor]:
        action = policy(rows, step).double()
        each = action[:, None]
        if not self._substitutes:
            return action, ~(is_near & ((self.low <= each) & (each <= self.high)).all(2)).any(1)
        gaps = (each.maximum(self.low).minimum(self.high) - each) / self.units
        best = (gaps * gaps).sum(2).where(is_near, math.inf).argmin(1)
        ask = ~(is_near.any(1) & action.isfinite().all(1))
        moved = action.maximum(self.low[best]).minimum(self.high[best])
        return action.where(ask[:, None], moved), ask
