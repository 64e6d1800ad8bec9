"""The actor's and the critics' passes in an update, with gradients that are derived by hand.

Tensors are `[members, 1 or 2, rows, ...]`. A second axis of 2 has the twin critics or, for the
actor, the observations and the next observations.
"""

import torch
from torch import Tensor

from trl_unlearn.agents.nn.ensemble import MemberNetwork
from trl_unlearn.agents.nn.manual_backward import make_pass
from trl_unlearn.ops.squashed import LEAST_LOG_STD, MOST_LOG_STD, log_stretch

_clamp_backward = torch.ops.aten.hardtanh_backward.default


class ActorPass:
    """Samples actions at observations and at those that follow. Only the first get a gradient."""

    def __init__(self, actor: MemberNetwork, rows: int) -> None:
        self._pass, self._rows = make_pass(actor, 2 * rows, rows), rows
        self._inputs = self._pass.inputs.unflatten(1, (2, rows))

    def sample(self, features: Tensor, noise: Tensor, log_normal: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actions for standard normal `noise`, and their log densities."""
        self._inputs.copy_(features)
        mean, self._raw = self._pass.forward().unflatten(1, (2, self._rows)).chunk(2, -1)
        log_std = self._raw.clamp(LEAST_LOG_STD, MOST_LOG_STD)
        self._deviation = log_std.exp().mul_(noise)
        unsquashed = mean + self._deviation
        self._action = unsquashed.tanh()
        return self._action, log_normal - log_stretch(log_std, unsquashed, self._action)

    def weight_gradient(self, grad_q: Tensor, temperature: Tensor) -> Tensor:
        """Return the gradient of the mean of `temperature * log density - Q`, given dQ / da."""
        action, deviation, raw = self._action[:, 0], self._deviation[:, 0], self._raw[:, 0]
        # The log density's derivative is 2a by the unsquashed action, and -1 by the log std.
        at_mean = torch.add(
            (action * action).mul_(grad_q).sub_(grad_q), action * temperature, alpha=2
        )
        at_log_std = (at_mean * deviation).sub_(temperature)
        at_raw = _clamp_backward(at_log_std, raw, LEAST_LOG_STD, MOST_LOG_STD)
        return self._pass.weight_gradient(torch.cat([at_mean, at_raw], -1).div_(self._rows))


class TwinPass:
    """One stage of both critics, a base or a correction. It may be blind to the action."""

    def __init__(self, stage: MemberNetwork, rows: int, actions: int, reads_action: bool) -> None:
        self._pass, self.reads_action = make_pass(stage, rows, actions=actions), reads_action
        inputs = self._pass.inputs.unflatten(0, (-1, 2))
        self._action, self._features = inputs[..., :actions], inputs[..., actions:]
        self._shape, self._flat = inputs.shape[:-1], (-1, rows, 1)

    def __call__(self, action: Tensor, features: Tensor | None = None) -> Tensor:
        """Return the values. Without `features`, they are those of the last call."""
        if features is not None:
            self._features.copy_(features)
        if self.reads_action:
            self._action.copy_(action)
        return self._pass.forward().view(self._shape)

    def weight_gradient(self, grad_values: Tensor) -> Tensor:
        return self._pass.weight_gradient(grad_values.view(self._flat))

    def action_gradient(self, grad_values: Tensor) -> Tensor:
        """Return the gradient at the action, `[members, rows, actions]`, through both twins."""
        by_twin = self._pass.input_gradient(grad_values.view(self._flat))
        return torch.unflatten(by_twin, 0, (-1, 2)).sum(1)
