"""Brings the features of a reward model to unit scale, and sets their outliers aside."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.preferences import Preferences
from trl_unlearn.core.state import State
from trl_unlearn.ops.outliers import keeps_its_zero, name_cells, reaches
from trl_unlearn.ops.scaling import centre_and_spread, usual_range
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.privacy.scales import LEAST_REACH, private_scales
from trl_unlearn.privacy.units import PrivacyUnits

FIELDS = ("centre", "origin", "factor", "low", "high", "is_marked")
# A column gets an input that marks its outliers if it has this many.
FEWEST_MARKED = 3
# A feature this many spreads from 0 keeps under four digits of its spread in float32.
FLOAT32_REACH = 1000
CELLS_PER_PASS, MOST_REMARKS = 2**20, 10


class FeatureScaling(nn.Module):
    """Maps raw features to a network's inputs, in float64: `(features - origin) * factor`.

    A cell below `low` or above `high` is an outlier, and reads as the `centre`. A column that
    `is_marked` has one more input, which is -1 or 1 there, so the model learns what that means.
    """

    def __init__(self, values: State) -> None:
        super().__init__()
        self.centre, self.origin, self.factor, self.low, self.high, self.is_marked = (
            torch.as_tensor(values[name], dtype=torch.float64).clone() for name in FIELDS
        )
        self.marked = self.is_marked.nonzero()[:, 0]
        self.width = len(self.centre) + len(self.marked)

    def state(self) -> State:
        return {name: getattr(self, name) for name in FIELDS}

    def forward(self, features: Tensor) -> Tensor:
        cells = features.double()
        sides = (cells > self.high).double() - (cells < self.low).double()
        inputs = (torch.where(sides == 0, cells, self.centre) - self.origin) * self.factor
        if not len(self.marked):
            return inputs
        return torch.cat([inputs, sides.index_select(1, self.marked)], 1)

    def inputs(self, features: Array) -> Tensor:
        """Return the inputs of many rows, in float32."""
        inputs = torch.empty(len(features), self.width)
        for part in _passes(len(features), self.width):
            inputs[part] = self(torch.from_numpy(features[part]))
        return inputs

    def differences(self, pairs: Preferences, is_rough: bool) -> Tensor:
        """Return the inputs of chosen less those of rejected, in float32.

        A private scaling `is_rough`: its centres are coarse or unknown, and it has no marks. So
        there a difference is 0 if it is too large for two usual cells.
        """
        items, result = np.asarray(pairs.items), torch.empty(len(pairs), self.width)
        reach = torch.minimum(self.high - self.centre, self.centre - self.low) * self.factor
        reach = reach.nan_to_num(LEAST_REACH, LEAST_REACH)
        for part in _passes(len(pairs), self.width):
            first, second = (
                torch.from_numpy(items[side[part]]) for side in (pairs.chosen, pairs.rejected)
            )
            if is_rough:
                apart = (first.double() - second) * self.factor
                result[part] = apart.where(apart.abs() <= reach, 0)
            else:
                result[part] = self(first) - self(second)
        return result

    @property
    def needs_float64(self) -> bool:
        """Whether a feature may lie so far from 0 that float32 would lose its differences."""
        return not bool(((self.centre * self.factor).abs() <= FLOAT32_REACH).all())

    def outliers(self, features: Array, rows: Array) -> list[str]:
        """Name the outliers of the first columns that have any. `rows` indexes `features`."""
        low, high, remarks = self.low.numpy(), self.high.numpy(), []
        columns = np.flatnonzero((features.min(0) < low) | (features.max(0) > high))
        for at in columns[:MOST_REMARKS]:
            cells = features[rows, at].astype(float)
            named = name_cells(cells, (cells < low[at]) | (cells > high[at]))
            remarks.append(f"feature {at} has outliers, which are read as missing: {named}")
        if len(columns) > MOST_REMARKS:
            remarks.append(f"{len(columns) - MOST_REMARKS:,} more features have outliers")
        return remarks

    def far_apart(self, features: Array, pairs: Array) -> list[str]:
        """Name the pairs whose rough difference is 0, in the columns that have no bounds."""
        factor, remarks = self.factor.numpy(), list[str]()
        may_have = self.low.isinf().numpy() & (np.ptp(features, axis=0) * factor > LEAST_REACH)
        for at in np.flatnonzero(may_have):
            cells = features[pairs, at].astype(float)
            is_far = np.ptp(cells, axis=1, keepdims=True) * factor[at] > LEAST_REACH
            if is_far.any() and len(remarks) < MOST_REMARKS:
                farther = abs(cells - np.median(cells)).argmax(1)[:, None] == np.arange(2)
                named = name_cells(cells, is_far & farther)
                remarks.append(f"feature {at} has outliers, which training leaves out: {named}")
        return remarks


def _passes(rows: int, width: int) -> Iterator[slice]:
    step = max(1, CELLS_PER_PASS // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def _scaling(
    centre: Array, spread: Array, reach: Array, has_outliers: Array, is_linear: bool
) -> State:
    """Return a scaling's values, without marks. `reach` is `[2, d]`, in spreads.

    A column without a centre or a spread has no outliers. A linear reward may be learned on sums of
    steps and score one step, so its bounds take in 0, unless the column `has_outliers`.
    """
    is_bounded, inner = ~np.isnan(centre) & (spread > 0), centre * (has_outliers | (not is_linear))
    has_zero = is_linear & np.array(list(map(keeps_its_zero, centre, spread)))
    return {
        "centre": centre,
        "origin": np.where(has_zero, 0, np.nan_to_num(centre)),
        "factor": _inverse(spread),
        "low": np.where(is_bounded, np.minimum(centre, inner) - reach[0] * spread, -np.inf),
        "high": np.where(is_bounded, np.maximum(centre, inner) + reach[1] * spread, np.inf),
        "is_marked": np.zeros_like(centre),
    }


def _inverse(spread: Array) -> Array:
    inverse: Array = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    return inverse


def exact_scaling(pairs: Preferences, is_linear: bool) -> FeatureScaling:
    """Fit a scaling to all the responses. Swapping a pair changes no bit, so labels stay private.

    A linear reward sees only differences within pairs, so those that are not 0 give its factors.
    """
    items, rows = np.asarray(pairs.items), []
    for part in _passes(items.shape[1], len(items)):
        for column in np.ascontiguousarray(items[:, part].T):
            ordered = np.sort(column + 0.0)  # Without -0.0, which sorts anywhere among zeros.
            (low, high), (centre, spread) = usual_range(ordered), centre_and_spread(ordered)
            below, above = reaches(low, high, centre, spread) if spread else (0, 0)
            cells = column.astype(float)
            is_usual = (centre - below * spread <= cells) & (cells <= centre + above * spread)
            apart = cells[pairs.chosen] - cells[pairs.rejected]
            apart = apart[is_usual[pairs.chosen] & is_usual[pairs.rejected] & (apart != 0)]
            size = math.sqrt(np.square(apart).mean()) if is_linear and len(apart) else spread
            rows.append((centre, spread, below, above, (~is_usual).sum(), size))
    centres, spreads, *reach, outliers, sizes = np.array(rows).T
    values = _scaling(centres, spreads, np.array(reach), outliers > 0, is_linear)
    is_marked = (outliers >= FEWEST_MARKED) & (spreads > 0)
    return FeatureScaling(values | {"factor": _inverse(sizes), "is_marked": is_marked})


def private_scaling(
    pairs: Preferences,
    units: PrivacyUnits,
    plan: Plan,
    is_linear: bool,
    secret: np.random.Generator,
) -> FeatureScaling | None:
    """Estimate a scaling at the cost that the plan states, or return None for too few units."""
    items, sizes = np.asarray(pairs.items), np.bincount(units.owners)
    # In a secret order, since units are numbered by what the others hold.
    votes = secret.permutation(units.rows[np.cumsum(sizes) - sizes + secret.integers(sizes)])
    first, second = secret.permuted([pairs.chosen[votes], pairs.rejected[votes]], axis=0)
    others, cost = items[second] if is_linear else None, (plan.scaling_noise, plan.log_bin_delta)
    if (found := private_scales(items[first], others, plan.units, *cost, secret)) is None:
        return None
    # A network cannot take unbounded inputs, so a column without a centre is bounded around 0.
    centre, reach = found.centre if is_linear else np.nan_to_num(found.centre), [found.reach] * 2
    values = _scaling(centre, found.scale, np.array(reach), found.has_outliers, is_linear)
    return FeatureScaling(values if is_linear else values | {"is_marked": found.has_outliers})


def additive(scaling: FeatureScaling) -> FeatureScaling:
    """Keep only the factors, for a reward that is learned on sums of steps and scores one step."""
    zeros = torch.zeros_like(scaling.factor)
    kept = {"origin": zeros, "low": zeros - math.inf, "high": zeros + math.inf, "is_marked": zeros}
    return FeatureScaling(scaling.state() | kept)
