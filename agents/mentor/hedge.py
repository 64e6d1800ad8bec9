"""The learner of Plaut et al.: for each action, exponential weights or halving against the rest."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.core.answers import Answers
from trl_unlearn.core.interfaces import ActionValues, Array
from trl_unlearn.core.policy_module import PolicyModule
from trl_unlearn.core.seeding import UniformStream
from trl_unlearn.core.state import State, as_tensors
from trl_unlearn.ops.slabs import Cover, claims


class VotingPolicy(ActionValues):
    """Takes the action whose slabs claim the state with the most weight."""

    def __init__(self, cover: Cover, claims: Array) -> None:
        self.cover, self.claims = cover, claims

    def q_values(self, observations: Array, step: int = 0) -> Array:
        members, _, directions, _ = self.claims.shape
        member, parts = np.arange(members)[:, None, None], self.cover.parts(observations)
        votes: Array = self.claims[member, :, np.arange(directions), parts].sum(2)
        return votes

    def module(self) -> PolicyModule:
        return VotingModule(self.cover, self.claims[0])


class VotingModule(PolicyModule):
    """One member's `VotingPolicy` in torch."""

    def __init__(self, cover: Cover, claims: Array) -> None:
        super().__init__()
        self._cuts = int(cover.cuts)
        self.directions = nn.Buffer(torch.tensor(cover.directions))
        self.offsets = nn.Buffer(torch.tensor(cover.offsets))
        self.starts = nn.Buffer(self._cuts * torch.arange(len(cover.offsets)))
        self.claims = nn.Buffer(torch.tensor(claims).flatten(1).T.contiguous())

    def q_values(self, rows: Tensor, step: Tensor) -> Tensor:
        parts = (rows.double() @ self.directions + self.offsets).clamp(0, self._cuts - 1).long()
        return self.claims[self.starts + parts].sum(1)


class Hedger(ActionValues):
    """Weighs the slabs by the mentor's answers to random checks, and acts on their votes.

    With `uniforms`, each action's learner draws one slab at each step.
    """

    def __init__(
        self,
        cover: Cover,
        actions: int,
        answers: Sequence[Answers],
        rate: Callable[[int], float],
        uniforms: UniformStream | None,
    ) -> None:
        self._answers, self._rate, self._uniforms = answers, rate, uniforms
        self._counts = np.zeros((len(answers), actions, len(cover.offsets), int(cover.cuts)))
        self.voting = VotingPolicy(cover, np.zeros_like(self._counts))
        self._heard, self._step = [0] * len(answers), 0

    def q_values(self, observations: Array, step: int = 0) -> Array:
        """Return each action's weight, raised by 1 where its drawn slab claims the state."""
        votes = self.voting.q_values(observations)
        if self._uniforms:
            votes += self._uniforms.at(self._step)[:, None] < votes
        return votes

    def catch_up(self, step: int) -> dict[str, Array]:
        is_stale = not step or self._rate(step) != self._rate(self._step)
        self._step = step
        for member in range(len(self._answers)):
            if self._count(member) or is_stale:
                self._weigh(member)
        return {}

    def _count(self, member: int) -> bool:
        answers, since = self._answers[member], self._heard[member]
        self._heard[member] = len(answers)
        if since == len(answers) or not (checks := answers["is_check"][since:]).any():
            return False
        parts = self.voting.cover.parts(answers["observation"][since:][checks])
        actions = answers["action"][since:][checks, None]
        np.add.at(self._counts[member], (actions, np.arange(parts.shape[1]), parts), 1)
        return True

    def _weigh(self, member: int) -> None:
        self.voting.claims[member] = claims(self._counts[member], self._rate(self._step))

    def weights(self, member: int) -> dict[str, Tensor]:
        return as_tensors(self.voting.cover._asdict() | {"claims": self.voting.claims[member]})

    def member_state(self, member: int) -> State:
        return {"step": self._step}

    def load_member_state(self, member: int, state: State) -> None:
        self._step = state["step"]
        self._count(member)
        self._weigh(member)
