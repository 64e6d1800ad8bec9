"""RWT-DQN: transfer by re-weighted targeting (Chai, Zhang, Chen and Yan, arXiv 2601.21924).

The target task's Q is a base plus a correction. Both are fitted to TD targets that take V from
their sum, which is the *target task's* value. A source's TD target then differs from the target
task's by its reward alone, and that difference is all that the correction has to learn.
"""

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_unlearn.core.errors import UserError
from trl_unlearn.nn.checks import require_apart
from trl_unlearn.nn.dqn import TDLoss
from trl_unlearn.nn.network_calls import cast_for, frozen_outputs_of, outputs_of


class RWTQNetwork(nn.Module):
    """Action values as the sum of two modules, which share no trainable weights.

    `base` gives `[..., actions]`, and learns from the source. `correction` gives the same, or
    `[..., 1]` to shift all actions alike, and learns from the target task. It should be much
    simpler than the base and start at zero, as `QNetwork(size, actions, [], start_at_zero=True)`.
    """

    def __init__(self, base: nn.Module, correction: nn.Module) -> None:
        super().__init__()
        require_apart(base, correction)
        self.base, self.correction = base, correction

    def forward(self, observation: Any) -> Tensor:
        base_q = self.base(cast_for(self.base, observation))
        return _corrected(base_q, self.correction(cast_for(self.correction, observation)))


def _corrected(base_q: Tensor, correction: Tensor) -> Tensor:
    if correction.shape not in (base_q.shape, (*base_q.shape[:-1], 1)):
        raise UserError(
            f"the correction gives shape {tuple(correction.shape)}, and the base "
            f"{tuple(base_q.shape)}: it needs one output for each action, or one for all"
        )
    return base_q + correction


class RWTLoss(TDLoss):
    """RWT's two losses, on batches with TorchRL's keys. It also takes the arguments of `TDLoss`.

    `shrinkage` is the weight of a penalty on the correction's mean square. Call
    `sync_target_network` every so many updates.
    """

    network: RWTQNetwork

    def __init__(self, network: RWTQNetwork, *, shrinkage: float = 0.01, **options: Any) -> None:
        if not isinstance(network, RWTQNetwork):
            raise UserError("the network must be an RWTQNetwork(base, correction), unwrapped")
        if not shrinkage >= 0:
            raise UserError(f"shrinkage must be at least 0, not {shrinkage}")
        super().__init__(network, **options)
        self.shrinkage = shrinkage

    def base_loss(self, source: TensorDictBase, ratio: Tensor | None = None) -> Tensor:
        """Stage 1: fit the base to the source's transitions.

        `ratio` has p_target(s' | s, a) / p_source(s' | s, a) for each, where the dynamics differ.
        For an n-step transition, it is the product over its steps.
        """
        rows = self.read(source, ratio=ratio)
        return self.td_loss(outputs_of(self.network.base, rows.observation), rows)

    def correction_loss(self, target: TensorDictBase) -> Tensor:
        """Stage 2: fit the correction to what the base gets wrong on the target task."""
        rows = self.read(target)
        base_q = frozen_outputs_of(self.network.base, rows.observation)
        correction = outputs_of(self.network.correction, rows.observation)
        q_values = _corrected(base_q, correction)
        # Every action is shrunk, so that the base decides where the target task has no data.
        penalty = self.shrinkage * correction.square().mean()
        return self.td_loss(q_values, rows) + penalty + self.conservative_penalty(q_values, rows)

    def forward(
        self, *, target: TensorDictBase, source: TensorDictBase, ratio: Tensor | None = None
    ) -> Tensor:
        """Return the sum of the two losses. Each one's gradient reaches only its own module.

        The batches are named, since swapping them would silently learn the source's task.
        """
        return self.base_loss(source, ratio) + self.correction_loss(target)
