"""A network that learns the mentor's choice from every answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.agents.nn.ensemble import gradient_of
from trl_unlearn.agents.nn.features import Standardised
from trl_unlearn.agents.nn.networks import MemberQNetwork
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.core.answers import Answers
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.bellman import action_value
from trl_unlearn.ops.rows import deviations
from trl_unlearn.ops.schedules import has_grown

MAX_NORM, RESCALE_GROWTH, GRADIENT_ROWS = 10.0, 1.25, 256


@dataclass(frozen=True)
class ImitationSettings:
    """A schedule: `updates` gradient steps `every` steps, and `pretrain` on demonstrations."""

    every: int
    updates: int
    pretrain: int
    batch_size: int
    lr: float


class Imitator:
    """Fits a network's logits to the mentor's answers by cross-entropy. They serve as values."""

    def __init__(
        self,
        network: MemberQNetwork,
        answers: Sequence[Answers],
        generators: Sequence[np.random.Generator],
        settings: ImitationSettings,
    ) -> None:
        self._network, self._answers, self._generators = network, answers, generators
        self._settings, self._device = settings, network.trust.device
        self._optimiser = MemberAdam(network, settings.lr, MAX_NORM)

    def catch_up(self, step: int) -> dict[str, Array]:
        settings = self._settings
        updates = settings.updates if step else settings.pretrain * bool(len(self._answers[0]))
        if step % settings.every or not updates:
            return {}
        if has_grown(max(step - settings.every, 0), step, RESCALE_GROWTH):
            self._rescale()
        losses = torch.stack([self._update() for _ in range(updates)], 1)
        return {"train/loss": losses.cpu().numpy().mean(1, dtype=float)}

    def _update(self) -> Tensor:
        rows, actions, has_answers = self._sample(self._settings.batch_size)
        logits = self._network(self._network.features(rows))
        loss = -action_value(logits.log_softmax(-1), actions).mean(-1) * has_answers
        self._optimiser.step(gradient_of(loss, self._network))
        return loss.detach()

    def _sample(self, count: int) -> list[Tensor]:
        first = self._answers[0]["observation"]
        rows = np.zeros((len(self._answers), count, first.shape[1]), first.dtype)
        actions = np.zeros(rows.shape[:2], np.int64)
        for member, (answers, rng) in enumerate(zip(self._answers, self._generators, strict=True)):
            if len(answers):
                drawn = rng.integers(len(answers), size=count)
                rows[member] = answers["observation"][drawn]
                actions[member] = answers["action"][drawn]
        has_answers = np.array([len(each) > 0 for each in self._answers])
        return [torch.from_numpy(each).to(self._device) for each in (rows, actions, has_answers)]

    def _rescale(self) -> None:
        features, units = self._network.features, self._network.units
        for member, answers in enumerate(self._answers):
            if not len(rows := answers["observation"]):
                continue
            if units:
                units.fit_inputs(member, rows)
                units.reward_scale[member] = 1  # Logits have no units.
            elif isinstance(features, Standardised):
                found = {"mean": rows.mean(0, dtype=float), "scale": deviations(rows)}
                tensors = {name: torch.from_numpy(each) for name, each in found.items()}
                copy_into(features.member_weights(member), tensors)

    def input_gradients(self) -> Array:
        """Differentiate the answer's lead over the mean logit by some answers' observations."""
        rows, actions, _ = self._sample(GRADIENT_ROWS)
        rows = (rows if rows.is_floating_point() else rows.float()).requires_grad_()
        logits = self._network(self._network.features(rows))
        lead = action_value(logits, actions) - logits.mean(-1)
        return torch.autograd.grad(lead.sum(), rows)[0].cpu().numpy().astype(float)

    def weights(self, member: int) -> dict[str, Tensor]:
        return self._network.member_weights(member)

    def member_state(self, member: int) -> State:
        return {
            "weights": self.weights(member),
            "optimiser": self._optimiser.member_state(member),
            "generator": self._generators[member].bit_generator.state,
        }

    def load_member_state(self, member: int, state: State) -> None:
        copy_into(self.weights(member), state["weights"])
        self._optimiser.load_member_state(member, state["optimiser"])
        self._generators[member].bit_generator.state = state["generator"]
