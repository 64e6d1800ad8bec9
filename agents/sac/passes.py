"""The actor's and the critics' passes in an update, with gradients that are derived by hand.

The layers run in torch. The arithmetic between them is on the backend's views of their memory,
`[members, 1 or 2, rows, ...]`. A second axis of 2 has the twin critics or, for the actor, the
observations and the next observations.
"""

from typing import Any

from torch import Tensor

from trl_unlearn.agents.nn.ensemble import MemberNetwork
from trl_unlearn.agents.nn.manual_backward import make_pass
from trl_unlearn.core.arrays import Backend
from trl_unlearn.ops.squashed import LEAST_LOG_STD, MOST_LOG_STD, log_stretch


class ActorPass:
    """Samples actions at observations and at those that follow. Only the first get a gradient."""

    def __init__(self, actor: MemberNetwork, rows: int, backend: Backend) -> None:
        self._pass = own = make_pass(actor, 2 * rows, learning=rows)
        self._rows, self._xp, view = rows, backend.xp, backend.view
        self._features = view(own.inputs.unflatten(1, (2, rows)))
        self._mean, self._log_std = map(view, own.outputs.unflatten(1, (2, rows)).chunk(2, -1))
        self._at_mean, self._at_log_std = map(view, own.grad_outputs.chunk(2, -1))

    def sample(self, features: Any, noise: Any, log_normal: Any) -> tuple[Any, Any]:
        """Return the actions for standard normal `noise`, and their log densities."""
        self._features[...] = features
        self._pass.forward()
        log_std = self._log_std.clip(LEAST_LOG_STD, MOST_LOG_STD)
        deviation = self._xp.exp(log_std) * noise
        unsquashed = self._mean + deviation
        action = self._xp.tanh(unsquashed)
        self._sampled = action[:, 0], deviation[:, 0], log_std[:, 0] == self._log_std[:, 0]
        return action, log_normal - log_stretch(log_std, unsquashed, action, self._xp)

    def weight_gradient(self, grad_q: Any, temperature: Any) -> Tensor:
        """Return the gradient of the mean of `temperature * log density - Q`, given dQ / da."""
        action, deviation, is_unclipped = self._sampled
        # The log density's derivative is 2a by the unsquashed action, and -1 by the log std.
        at_mean = 2 * temperature * action - grad_q * (1 - action * action)
        self._at_mean[...] = at_mean / self._rows
        self._at_log_std[...] = (at_mean * deviation - temperature) * is_unclipped / self._rows
        return self._pass.weight_gradient()


class TwinPass:
    """One stage of both critics, a base or a correction. It may be blind to the action."""

    def __init__(
        self, stage: MemberNetwork, rows: int, actions: int, reads_action: bool, backend: Backend
    ) -> None:
        self._pass = own = make_pass(stage, rows, actions=actions)
        self.reads_action = reads_action
        inputs, outputs, at_outputs, self._at_action = (
            backend.view(each.unflatten(0, (-1, 2)))
            for each in (own.inputs, own.outputs, own.grad_outputs, own.grad_actions)
        )
        self._action, self._features = inputs[..., :actions], inputs[..., actions:]
        self._values, self._at_values = outputs[..., 0], at_outputs[..., 0]

    def __call__(self, action: Any, features: Any = None) -> Any:
        """Return the values, valid until the next call. Without `features`, it keeps the last."""
        if features is not None:
            self._features[...] = features
        if self.reads_action:
            self._action[...] = action
        self._pass.forward()
        return self._values

    def weight_gradient(self, grad_values: Any) -> Tensor:
        self._at_values[...] = grad_values
        return self._pass.weight_gradient()

    def action_gradient(self, grad_values: Any) -> Any:
        """Return the gradient at the action, `[members, rows, actions]`, through both twins."""
        self._at_values[...] = grad_values
        self._pass.action_gradient()
        return self._at_action[:, 0] + self._at_action[:, 1]
