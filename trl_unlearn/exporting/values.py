"""Each kind of policy's Q as a module: encoded rows `[n, size]` in, `[n, actions]` out.

Those that act in NumPy are written again here in PyTorch, with the same precision.
"""

import torch
from torch import Tensor, nn

from trl_unlearn.agents.mentor.hedge import VotingPolicy
from trl_unlearn.agents.planning.bases import GaussianBasis, Linear, RidgeBasis
from trl_unlearn.agents.planning.plans import PlanPolicy
from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.core.state import State, as_tensors
from trl_unlearn.noisy_counts.codes import SoftCodes, StateCodes, TablePolicy


class NetworkValues(nn.Module):
    """The mean over the members, who are shards if there are several."""

    def __init__(self, policy: GreedyPolicy) -> None:
        super().__init__()
        self.network = policy.network

    def forward(self, rows: Tensor) -> Tensor:
        each = rows.expand(len(self.network.trust), -1, -1)
        return self.network.forward(self.network.features.forward(each)).mean(0)


class VoteValues(nn.Module):
    def __init__(self, policy: VotingPolicy) -> None:
        super().__init__()
        cover, claims = policy.cover, torch.tensor(policy.claims[0])
        self.directions, self.offsets = torch.tensor(cover.directions), torch.tensor(cover.offsets)
        self.claims, self._cuts = claims.flatten(1).T.contiguous(), int(cover.cuts)
        self.starts = self._cuts * torch.arange(len(self.offsets))

    def forward(self, rows: Tensor) -> Tensor:
        parts = (rows.double() @ self.directions + self.offsets).clamp(0, self._cuts - 1).long()
        return self.claims[self.starts + parts].sum(1)


class PlanValues(nn.Module):
    def __init__(self, policy: PlanPolicy) -> None:
        super().__init__()
        self._blueprint, (plan,) = policy.blueprint, policy.plans
        self._plan = as_tensors(plan)

    def forward(self, rows: Tensor) -> Tensor:
        blueprint, plan = self._blueprint, self._plan
        total = rows.new_zeros(rows.shape[0], blueprint.actions, dtype=torch.float64)
        if not plan:
            return total
        designs = {
            name: _design(basis, plan["bases"][name], rows)
            for name, basis in blueprint.bases.items()
        }
        for name, stage in blueprint.stages.items():
            own, fit = designs[stage.basis], plan["greedy"][name]
            detail = own @ fit["detail"] if own.is_floating_point() else fit["detail"][own]
            total = total + plan["trust"][stage.expert] * (designs["trend"] @ fit["trend"] + detail)
        return total


def _design(basis: RidgeBasis, fitted: State, rows: Tensor) -> Tensor:
    """Features or, for a table, each row's place in it."""
    if isinstance(basis, Linear):
        constant = torch.ones_like(rows[:, :1], dtype=torch.float64)
        if basis.expand is None:
            return constant
        standard = (rows.double() - fitted["centre"]) / fitted["spread"]
        return torch.cat([constant, basis.expand.forward(standard[None])[0].double()], 1)
    if isinstance(basis, GaussianBasis):
        points = (rows.double() - fitted["centre"]) / fitted["unit"]
        exponent = -squared_distances(points, fitted["landmarks"]) / 2
        features: Tensor = exponent.clamp(-50, 0).exp() @ fitted["whitening"]
        return features
    # The place after the table's last is that of every state that it lacks.
    is_same = (rows[:, None] == fitted["states"]).all(-1).int()
    return nn.functional.pad(is_same, (0, 1), value=1).argmax(1)


def squared_distances(points: Tensor, others: Tensor) -> Tensor:
    """Expanded, so it is for points near the origin."""
    return points.square().sum(1, keepdim=True) - 2 * points @ others.T + others.square().sum(1)


class TableValues(nn.Module):
    """It also takes each row's step in its episode."""

    def __init__(self, policy: TablePolicy) -> None:
        super().__init__()
        self.q, self._codes = torch.tensor(policy.q).mT.contiguous(), policy.codes
        if isinstance(self._codes, SoftCodes):
            encoder = self._codes.encoder
            assert isinstance(encoder, GreedyPolicy)
            self.encoder = NetworkValues(encoder)

    def forward(self, rows: Tensor, step: Tensor) -> Tensor:
        step = step.long()
        step = step.where(step < len(self.q), 0)
        if isinstance(self._codes, StateCodes):
            number = torch.zeros_like(step)
            for column, size in zip(rows.long().unbind(1), self._codes.sizes, strict=True):
                number = number * size + column
            return self.q[step, number]
        codes = self.encoder.forward(rows).double().softmax(-1)
        return (codes[:, None] @ self.q[step].double())[:, 0]


def values_of(policy: object) -> nn.Module:
    match policy:
        case GreedyPolicy():
            return NetworkValues(policy)
        case VotingPolicy():
            return VoteValues(policy)
        case PlanPolicy():
            return PlanValues(policy)
        case TablePolicy():
            return TableValues(policy)
    raise TypeError(f"{type(policy).__name__} has no program")
