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
        self._xp, view = backend.xp, backend.view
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
        self._sampled = action[:, 0], deviation[:, 0], (log_std == self._log_std)[:, 0]
        return action, log_normal - log_stretch(log_std, unsquashed, action, self._xp)

    def backward(self, grad_q: Any, weight: Any) -> Tensor:
        """Return the gradient of the sum of `weight * log density - Q`, given dQ / da."""
        action, deviation, is_unclipped = self._sampled
        # The log density's derivative is 2a by the unsquashed action, and -1 by the log std.
        self._at_mean[...] = at_mean = (2 * weight + grad_q * action) * action - grad_q
        self._at_log_std[...] = (at_mean * deviation - weight) * is_unclipped
        return self._pass.backward()


class TwinPass:
    """One stage of both critics, a base or a correction. It may be blind to the action.

    It values two actions at each row, the `taken` one and one that the actor has `drawn`, since one
    long pass is cheaper than two. Write each loss's gradient to `at_taken` and `at_drawn`.
    """

    def __init__(
        self, stage: MemberNetwork, rows: int, actions: int, reads_action: bool, backend: Backend
    ) -> None:
        self._pass = own = make_pass(stage, 2 * rows, rows, actions)
        self.reads_action = reads_action
        inputs, outputs, at_outputs = (
            backend.view(each.unflatten(0, (-1, 2)).unflatten(2, (2, rows)).movedim(2, 0))
            for each in (own.inputs, own.outputs, own.grad_outputs)
        )
        self._actions, self._features = tuple(inputs[..., :actions]), inputs[..., actions:]
        (self.taken, self.drawn), (self.at_taken, self.at_drawn) = (
            each[..., 0] for each in (outputs, at_outputs)
        )
        self._at_action = tuple(backend.view(own.grad_actions.unflatten(0, (-1, 2)).movedim(1, 0)))

    def forward(self, features: Any, taken: Any, drawn: Any) -> None:
        self._features[...] = features
        if self.reads_action:
            self._actions[0][...], self._actions[1][...] = taken, drawn
        self._pass.forward()

    def backward(self) -> tuple[Tensor, Any]:
        """Return the gradient at the weights, and that at the drawn action through both twins."""
        return self._pass.backward(), self._at_action[0] + self._at_action[1]


class TargetPass:
    """One stage of both target critics."""

    def __init__(
        self, stage: MemberNetwork, rows: int, actions: int, reads_action: bool, backend: Backend
    ) -> None:
        self._pass, self._reads_action = make_pass(stage, rows), reads_action
        inputs, outputs = (
            backend.view(each.unflatten(0, (-1, 2)))
            for each in (self._pass.inputs, self._pass.outputs)
        )
        self._action, self._features = inputs[..., :actions], inputs[..., actions:]
        self._values = outputs[..., 0]

    def __call__(self, features: Any, action: Any) -> Any:
        """Return the values, valid until the next call."""
        self._features[...] = features
        if self._reads_action:
            self._action[...] = action
        self._pass.forward()
        return self._values
