"""DP-SGD on preference pairs, for your own reward network and optimiser."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, func, nn
from torch.nn.modules.batchnorm import _BatchNorm

from trl_unlearn.core import seeding
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.precision import full_precision
from trl_unlearn.nn.accountant import PrivacyAccountant
from trl_unlearn.nn.checks import require_count
from trl_unlearn.nn.network_calls import training_paused
from trl_unlearn.nn.votes import units_of
from trl_unlearn.ops.preferences import preference_loss
from trl_unlearn.privacy.mechanisms import (
    as_float64,
    clipped_sum,
    set_noisy_gradients,
    sums_by_owner,
)
from trl_unlearn.privacy.pair_gradients import passes
from trl_unlearn.privacy.plan import DEFAULT_DELTA

# The most floats of pairs' gradients that one pass may hold.
GRADIENT_FLOATS = 2**27


class PrivateGradients:
    """Differentially private gradients of a reward network's loss on preference pairs.

    Call `backward()` in place of `loss.backward()`, and then step any optimiser. It holds the
    votes and samples each batch itself, because epsilon is true only of that sampling.

    Args:
        network: Maps a batch of responses to one reward each. It is run in evaluation mode.
        chosen, rejected: The network's inputs, with a row for each pair.
        users: An id for each pair, to protect each person with all of their votes. None protects
            single pairs.
        epsilon, delta, steps: The budget, and the number of `backward()` calls that spends it.
        batch_size: The expected number of units (users, or pairs) in a step. None is all.
        clip: The most that the norm of a unit's mean gradient may be.
        votes_per_user: The most of a user's votes that a step reads, drawn afresh. None is all.
        loss: From one pair's margin, chosen less rejected, to its loss. Bradley-Terry by default.
        pairs_per_pass: The most pairs whose gradients are in memory at once. A large network gets
            fewer. With 1, `torch.vmap` is not used, so the network may branch on its input.
    """

    def __init__(
        self,
        network: nn.Module,
        chosen: Tensor,
        rejected: Tensor,
        *,
        users: Any,
        epsilon: float,
        steps: int,
        delta: float = DEFAULT_DELTA,
        batch_size: int | None = None,
        clip: float = 1.0,
        votes_per_user: int | None = None,
        loss: Callable[[Tensor], Tensor] = preference_loss,
        pairs_per_pass: int = 256,
    ) -> None:
        require_count("pairs_per_pass", pairs_per_pass)
        if votes_per_user is not None:
            require_count("votes_per_user", votes_per_user)
        _require_separable(network)
        self._units = units_of(chosen, rejected, users, votes_per_user)
        self._network, self._chosen, self._rejected = network, chosen.detach(), rejected.detach()
        self._loss, self._pairs_per_pass = loss, pairs_per_pass
        self.accountant = PrivacyAccountant(
            mechanism="dp_sgd",
            unit="pair" if users is None else "user",
            units=self._units.count,
            weights=sum(each.numel() for each in _trained(network)),
            epsilon=epsilon,
            delta=delta,
            steps=steps,
            clip=clip,
            batch_size=batch_size,
        )

    def backward(self) -> None:
        """Spend one step, and overwrite `.grad` of each trained weight with a private gradient.

        Nothing is returned, since the loss and the size of the batch are not private.
        """
        _require_separable(self._network)
        weights = _trained(self._network)
        plan, secret = self.accountant.spend(), seeding.secret_generator()

        rows = self._units.sample(plan.sample_rate, secret)  # Each unit by its own coin, and whole.
        total = as_float64(weights[0].new_zeros(sum(each.numel() for each in weights)))
        per_pass = min(self._pairs_per_pass, max(1, GRADIENT_FLOATS // len(total)))
        with _evaluating(self._network), full_precision(weights[0].device.type):
            by_pair = map(self._shares_of_the_mean, passes(rows, per_pass))
            for by_unit in sums_by_owner(by_pair):
                total += clipped_sum(by_unit, plan.clip)  # A unit that is not finite adds 0.
        set_noisy_gradients(weights, total, plan.noise * plan.clip, plan.expected_batch, secret)

    @torch.no_grad()
    def _shares_of_the_mean(self, rows: Array) -> tuple[Tensor, Array]:
        """Return each pair's share of its unit's mean gradient, `[rows, weights]`, and its unit."""
        device = _trained(self._network)[0].device
        pairs = torch.stack([self._chosen[rows], self._rejected[rows]], 1).to(device)
        flat = torch.cat([each.reshape(len(rows), -1) for each in self._gradients(pairs)], 1)
        shares = torch.from_numpy(self._units.shares[rows, None]).to(device)
        return flat * shares, self._units.owners[rows]

    def _gradients(self, pairs: Tensor) -> Any:
        """Return a tensor for each trained weight, which holds each pair's own gradient."""
        gradient = functools.partial(func.grad(self._pair_loss), _trained(self._network))
        if self._pairs_per_pass == 1:
            # `vmap` refuses random draws. Here, one pair's must not shift those of the next.
            with torch.random.fork_rng([pairs.device] if pairs.is_cuda else []):
                return gradient(pairs[0])
        try:
            return func.vmap(gradient)(pairs)
        except RuntimeError as error:
            gradient(pairs[0])  # A fault that is not vmap's is raised here, as itself.
            raise UserError("torch.vmap cannot run this network: set pairs_per_pass=1") from error

    def _pair_loss(self, weights: list[Tensor], pair: Tensor) -> Tensor:
        """Return one pair's loss. The network sees it alone, so no layer can mix two units.

        It gets copies of its buffers, so nothing that it notes of the pair outlives the call.
        """
        stand_ins = dict(zip(_trained(self._network), weights, strict=True))
        stand_ins |= {each: each.clone() for each in self._network.buffers()}
        # Torch's own tying would leave the stand-ins inside a layer that has two names.
        named = {name: stand_ins.get(each, each) for name, each in _slots(self._network)}
        rewards = func.functional_call(self._network, named, (pair,), tie_weights=False)
        if not isinstance(rewards, Tensor) or rewards.numel() != 2:
            raise UserError("the network must return a tensor with one reward for each response")
        chosen, rejected = rewards.flatten()
        return self._loss(chosen - rejected)

    def state_dict(self) -> dict[str, Any]:
        """Return what has been spent, to be saved with the network and the optimiser."""
        return self.accountant.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.accountant.load_state_dict(state)


def _trained(network: nn.Module) -> list[Tensor]:
    weights: list[Tensor] = [each for each in network.parameters() if each.requires_grad]
    if not weights:
        raise UserError("the network has no weight that requires a gradient")
    return weights


def _slots(network: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield each layer's tensors by name: a tied weight under each, a reused layer just once."""
    for name, layer in network.named_modules():
        yield from layer.named_parameters(name, recurse=False, remove_duplicate=False)
        yield from layer.named_buffers(name, recurse=False, remove_duplicate=False)


def _require_separable(network: nn.Module) -> None:
    """Refuse the layers that show the votes by some way other than a dense gradient."""
    for name, layer in network.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or not layer.track_running_stats):
            raise UserError(
                f"the layer {name!r} normalises by its batch, which mixes people's votes: use "
                "LayerNorm or GroupNorm, or freeze its statistics with .eval()"
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (
            layer.max_norm is not None or (layer.sparse and layer.weight.requires_grad)
        ):
            raise UserError(
                f"the layer {name!r} would change only the rows that the votes use, and so show "
                "which those are: give it max_norm=None and sparse=False"
            )


@contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    """Turn dropout off. Its masks are not secret, and one unit would shift everyone else's.

    Attention's inference kernels stay off too, since `torch.func` cannot run them. So does cuDNN
    for a recurrent network, for which it has no backward pass in evaluation mode.
    """
    was_fast, had_cudnn = torch.backends.mha.get_fastpath_enabled(), torch.backends.cudnn.enabled
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        if any(isinstance(layer, nn.RNNBase) for layer in network.modules()):
            torch.backends.cudnn.enabled = False
        with training_paused(network):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
        torch.backends.cudnn.enabled = had_cudnn
