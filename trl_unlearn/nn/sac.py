"""Soft actor-critic (Haarnoja et al., 2018), with a tuned temperature, and RWT for its critics."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_unlearn.core.errors import UserError
from trl_unlearn.nn.checks import require_apart, require_count
from trl_unlearn.nn.dqn import QNetwork
from trl_unlearn.nn.network_calls import (
    LossWithTarget,
    cast_for,
    follow,
    frozen,
    outputs_of,
    stop_training,
)
from trl_unlearn.nn.transitions import Key, TransitionBatch, read_transitions, write_td_errors
from trl_unlearn.ops.squashed import (
    LEAST_LOG_STD,
    MOST_LOG_STD,
    NO_BOUND,
    log_stretch,
    normal_log_density,
    to_unit_range,
)


class Actor(nn.Module):
    """A Gaussian policy that tanh squashes between `low` and `high`, which have an action's shape.

    `network` is the size of an observation, for a perceptron with `hidden` layers. Or it is any
    module from `n` observations to `[n, 2 * entries]`: the means, then the log deviations.
    An entry whose bounds are equal is 0 for the critics, and has no part in the entropy.
    """

    def __init__(
        self,
        network: int | nn.Module,
        low: ArrayLike,
        high: ArrayLike,
        hidden: Sequence[int] = (64, 64),
    ) -> None:
        super().__init__()
        lows, highs = (torch.as_tensor(each, dtype=torch.float64) for each in (low, high))
        try:
            lows, highs = torch.broadcast_tensors(lows, highs)
        except RuntimeError:
            shapes = tuple(lows.shape), tuple(highs.shape)
            raise UserError("low and high have the shapes {} and {}".format(*shapes)) from None
        if not ((lows > -NO_BOUND) & (lows <= highs) & (highs < NO_BOUND)).all():
            raise UserError("low and high must be finite, and low must not be above high")
        self.action_shape, self.action_size = lows.shape or (1,), lows.numel()
        # Not a buffer: in float32 that would be rounded, and `double()` could not undo it.
        bounds = lows, highs, (highs + lows) / 2, (highs - lows) / 2
        self._bounds = torch.stack(bounds).reshape(4, -1).cpu()
        self.is_free = nn.Buffer((lows < highs).flatten().float())
        if not isinstance(network, nn.Module):
            network = QNetwork(network, 2 * self.action_size, hidden)
        self.network = network

    def forward(self, observation: Any, explore: bool = False) -> Tensor:
        """Return the likeliest action, or a sampled one, in the environment's units and shape."""
        mean, log_std = self._gaussian(self.network(cast_for(self.network, observation)))
        unsquashed = mean + log_std.exp() * torch.randn_like(mean) if explore else mean
        low, high, centre, reach = self._bounds.to(mean.device, _wide(mean, self.is_free))
        action: Tensor = (centre + reach * unsquashed.tanh()).clamp(low, high)
        return action.reshape(*action.shape[:-1], *self.action_shape)

    def sample(self, observation: Any) -> tuple[Tensor, Tensor]:
        """Return `n` sampled actions, flat and in [-1, 1], and their log densities there."""
        mean, log_std = self._gaussian(outputs_of(self.network, observation))
        noise = torch.randn_like(mean)
        unsquashed = mean + log_std.exp() * noise
        action = unsquashed.tanh()
        alone, *parts = (each[..., None] for each in (noise, log_std, unsquashed, action))
        by_entry = normal_log_density(alone) - log_stretch(*parts)
        return action * self.is_free, (by_entry * self.is_free).sum(-1)

    def scaled(self, action: Tensor) -> Tensor:
        """Return `n` actions in the environment's units as `sample` has them."""
        if action.numel() != len(action) * self.action_size:
            shapes = tuple(action.shape[1:]), tuple(self.action_shape)
            raise UserError("each 'action' has shape {}, and the actor's {}".format(*shapes))
        flat = action.reshape(len(action), -1)
        *_, centre, reach = self._bounds.to(flat.device, _wide(flat, self.is_free))
        return to_unit_range(flat, centre, reach).to(self.is_free.dtype)

    def _gaussian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        if outputs.shape[-1] != 2 * self.action_size:
            raise UserError(
                f"the actor's network has {outputs.shape[-1]} outputs, and needs "
                f"{2 * self.action_size}: a mean and a log deviation for each entry of an action"
            )
        mean, log_std = outputs.chunk(2, -1)
        return mean, log_std.clamp(LEAST_LOG_STD, MOST_LOG_STD)


def _wide(first: Tensor, second: Tensor) -> torch.dtype:
    return torch.promote_types(first.dtype, second.dtype)


class Critic(nn.Module):
    """A perceptron from observations, and actions in [-1, 1], to values `[n]`.

    It takes the further arguments of `QNetwork`, such as `layer_norm` and `start_at_zero`.
    """

    def __init__(
        self, observation_size: int, action_size: int, hidden: Sequence[int] = (64, 64), **more: Any
    ) -> None:
        super().__init__()
        require_count("observation_size", observation_size)
        require_count("action_size", action_size)
        self._sizes = {"observations": observation_size, "actions": action_size}
        self.network = QNetwork(action_size + observation_size, 1, hidden, **more)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        for (name, size), given in zip(self._sizes.items(), (observation, action), strict=True):
            if given.shape[-1:] != (size,):
                raise UserError(f"{name} must have shape (..., {size}), not {tuple(given.shape)}")
        values: Tensor = self.network(torch.cat([action, observation.to(action.dtype)], -1))[..., 0]
        return values


def _listed(critics: Any) -> list[nn.Module]:
    if isinstance(critics, nn.Module) and not isinstance(critics, nn.ModuleList):
        raise UserError("critics must be a list of modules, usually two")
    return list(critics)


class SACLoss(LossWithTarget):
    """SAC's three losses on a batch with TorchRL's keys. Each reaches only its own parameters.

    Its `parameters()` are the actor's, the critics' and the temperature, so that one optimiser
    serves. Call `sync_target_network` after each of its steps.

    Args:
        actor: The policy.
        critics: Usually two modules that are called as a `Critic` is. The least value counts.
        gamma: The discount for one step.
        temperature: The entropy's first weight, in the units of the rewards.
        target_entropy: The entropy to keep, for each entry of an action in [-1, 1].
        observation_key: As for `DQNLoss`.
        terminated_key: As for `DQNLoss`.
    """

    def __init__(
        self,
        actor: Actor,
        critics: Sequence[nn.Module],
        *,
        gamma: float = 0.99,
        temperature: float = 0.1,
        target_entropy: float = -1.0,
        observation_key: Key = "observation",
        terminated_key: Key | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= gamma <= 1:
            raise UserError(f"gamma must be from 0 to 1, not {gamma}")
        if not temperature > 0:
            raise UserError(f"temperature must be above 0, not {temperature}")
        if not isinstance(actor, Actor):
            raise UserError("the actor must be an Actor: pass your network to Actor(network, ...)")
        if not len(_listed(critics)) or len(set(critics)) < len(critics):
            raise UserError("the critics must be different modules, each with its own weights")
        self.actor, self.critics = actor, nn.ModuleList(critics)
        if any(map(nn.parameter.is_lazy, self.critics.parameters())):
            raise UserError("a critic has lazy layers: run it once, so that it can be copied")
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        stop_training(self.target_critics)
        self.log_temperature = nn.Parameter(actor.is_free.new_tensor(math.log(temperature)))
        self.gamma, self.target_entropy = gamma, target_entropy * int(actor.is_free.sum())
        self._keys = observation_key, terminated_key

    def forward(self, batch: TensorDictBase, weight: Tensor | None = None) -> Tensor:
        """Return the losses' sum. `weight` has one for each transition, for the critics' loss."""
        rows = self.read(batch, weight)
        td_target = self.td_target(rows)
        errors = self.values(self.critics, rows) - td_target
        write_td_errors(batch, errors.abs().amax(0))
        return (rows.weight * errors.square()).mean(1).sum() + self.policy_loss(rows)

    def read(
        self, batch: TensorDictBase, weight: Tensor | None = None, ratio: Tensor | None = None
    ) -> TransitionBatch:
        """Check a batch, flatten it, and scale its actions. A row weighs `weight * ratio`."""
        rows = read_transitions(batch, weight, ratio, self.gamma, *self._keys)
        return rows._replace(action=self.actor.scaled(rows.action))

    def values(self, critics: Sequence[nn.Module] | nn.ModuleList, rows: TransitionBatch) -> Tensor:
        """Return each critic's value of the rows' observations and actions, `[critics, n]`."""
        found = [each(cast_for(each, rows.observation), rows.action) for each in critics]
        if any(each.numel() != len(rows.action) for each in found):
            raise UserError(f"a critic must give one value for each of {len(rows.action)} rows")
        return torch.stack([each.reshape(-1) for each in found])

    @torch.no_grad()
    def td_target(self, rows: TransitionBatch) -> Tensor:
        """Return r + gamma (min Q(s', a') - temperature log pi(a')), or r where it terminated."""
        action, log_density = self.actor.sample(rows.next_observation)
        following = rows._replace(observation=rows.next_observation, action=action)
        next_q = self.values(self.target_critics, following).amin(0)
        next_value = next_q - self.log_temperature.exp() * log_density
        td_target = rows.reward + torch.where(rows.terminated, 0, rows.discount * next_value)
        return td_target.to(torch.promote_types(next_q.dtype, torch.float32))

    def policy_loss(self, rows: TransitionBatch) -> Tensor:
        """Return the actor's loss, plus the temperature's."""
        action, log_density = self.actor.sample(rows.observation)
        with frozen(self.critics):
            q_value = self.values(self.critics, rows._replace(action=action)).amin(0)
        actor_loss = (self.log_temperature.detach().exp() * log_density - q_value).mean()
        excess_entropy = -log_density.detach().mean() - self.target_entropy
        loss: Tensor = actor_loss + self.log_temperature * excess_entropy
        return loss

    def sync_target_network(self, tau: float = 0.005) -> None:
        """Move the target critics this share of the way to the critics."""
        follow(self.target_critics, self.critics, tau)

    def _target(self) -> nn.Module:
        return self.target_critics


class RWTCritic(nn.Module):
    """A critic as the sum of a base, which learns from the source, and a correction.

    The correction should be much simpler, and start at zero.
    """

    def __init__(self, base: nn.Module, correction: nn.Module) -> None:
        super().__init__()
        require_apart(base, correction)
        self.base, self.correction = base, correction

    def forward(self, observation: Any, action: Tensor) -> Tensor:
        base_q: Tensor = self.base(observation, action).reshape(len(action))
        correction: Tensor = self.correction(observation, action).reshape(len(action))
        return base_q + correction


class RWTSACLoss(SACLoss):
    """SAC with RWT's two stages on its critics. It also takes the arguments of `SACLoss`.

    `shrinkage` is the weight of a penalty on the corrections' mean square.
    """

    def __init__(
        self, actor: Actor, critics: Sequence[RWTCritic], *, shrinkage: float = 0.01, **options: Any
    ) -> None:
        if not all(isinstance(each, RWTCritic) for each in _listed(critics)):
            raise UserError("each critic must be an RWTCritic(base, correction), unwrapped")
        if not shrinkage >= 0:
            raise UserError(f"shrinkage must be at least 0, not {shrinkage}")
        super().__init__(actor, critics, **options)
        self.shrinkage = shrinkage
        self._bases = [each.base for each in critics]
        self._corrections = [each.correction for each in critics]

    def forward(  # type: ignore[override]
        self, *, target: TensorDictBase, source: TensorDictBase, ratio: Tensor | None = None
    ) -> Tensor:
        """Return the losses' sum. `ratio` is as for `RWTLoss`. The actor learns on both batches."""
        ours, theirs = self.read(target), self.read(source, ratio=ratio)

        # Stage 1: fit the bases to the source. Its TD targets take V from the corrected critics.
        errors = self.values(self._bases, theirs) - self.td_target(theirs)
        base_loss = (theirs.weight * errors.square()).mean(1).sum()

        # Stage 2: fit the corrections to what the bases get wrong on the target task.
        corrections = self.values(self._corrections, ours)
        errors = self.values(self._bases, ours).detach() + corrections - self.td_target(ours)
        correction_loss = (ours.weight * errors.square()).mean(1).sum()

        # Shrink them on the source's rows too, so that the bases decide where it alone has been.
        both = torch.cat([corrections, self.values(self._corrections, theirs)], 1)
        penalty = self.shrinkage * both.square().mean(1).sum()
        policy_loss = (self.policy_loss(ours) + self.policy_loss(theirs)) / 2
        return base_loss + correction_loss + penalty + policy_loss
