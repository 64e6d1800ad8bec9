"""The trainer's RWT update: the gradients of `trl_unlearn.nn.RWTLoss`, derived by hand."""

from collections.abc import Sequence

from torch import Tensor

from trl_unlearn.agents.learner import Minibatch
from trl_unlearn.agents.nn.manual_backward import make_vjp
from trl_unlearn.agents.nn.networks import Expert
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.ops.bellman import action_value, on_action
from trl_unlearn.ops.losses import LossKind, conservative_gradient, regression


class RwtUpdate:
    """Takes one Adam step on every member's base, and then one on its correction."""

    def __init__(
        self,
        network: Expert,
        *,
        lr: float,
        correction_lr: float,
        shrinkage: float,
        max_norm: float,
        loss: LossKind,
        conservatism: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        assert network.correction is not None
        self._base_q, self._correction = network.base_vjp(), make_vjp(network.correction)
        self._expert = network
        self._shrinkage, self._loss, self._conservatism = shrinkage, loss, conservatism
        self.optimisers = {
            "base": MemberAdam(network.base, lr, max_norm, weight_decay),
            "correction": MemberAdam(network.correction, correction_lr, max_norm),
        }

    def __call__(self, target: Minibatch, sources: Sequence[Minibatch]) -> dict[str, Tensor]:
        (source,) = sources

        # Stage 1: fit the base to the source rows, each weighted by its density ratio.
        base_q, backward = self._base_q(source.features)
        base, actions = action_value(base_q, source.action), base_q.shape[-1]
        base_loss, grad_taken = regression(base, source.td_target, self._loss, source.weight)
        gradient = on_action(grad_taken, source.action, actions)
        gradient_norm = self.optimisers["base"].step(backward(gradient))

        # Stage 2: fit the correction to what the base gets wrong on the target rows.
        if self._expert.behind_cnn:
            base_q, inputs = self._expert.base_q(target.features)
        else:
            (base_q, _), inputs = self._base_q(target.features), target.features
        base = action_value(base_q, target.action)
        outputs, backward = self._correction(inputs)
        corrections = outputs.expand_as(base_q)
        correction = action_value(corrections, target.action)
        correction_loss, grad_taken = regression(correction, target.td_target - base, self._loss)
        gradient = on_action(grad_taken, target.action, actions)
        # Every action is shrunk, so that where the target has not been, the base decides.
        if self._shrinkage:
            gradient += corrections * (2 * self._shrinkage / (actions * base.shape[1]))
        if self._conservatism:
            gradient += conservative_gradient(
                base_q + corrections, target.action, self._conservatism, target.legal
            )
        self.optimisers["correction"].step(backward(gradient.sum_to_size(outputs.shape)))

        return {
            "train/base_loss": base_loss,
            "train/correction_loss": correction_loss,
            "train/correction_size": outputs.square().mean(-1).mean(-1, keepdim=True).sqrt_(),
            "train/gradient_norm": gradient_norm,
            "train/q_value": base + correction,
        }
