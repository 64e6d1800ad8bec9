"""The trainer's SAC update: the gradient of `trl_unlearn.nn.SACLoss`, derived by hand."""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.agents.nn.ensemble import padded
from trl_unlearn.agents.nn.optimiser import MemberAdam, flatten_weights
from trl_unlearn.agents.sac.networks import ActorCritic, TwinCritics, twins_of
from trl_unlearn.agents.sac.passes import ActorPass, TwinPass
from trl_unlearn.core.graphs import Graphed
from trl_unlearn.core.records import Batch, Weighted
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.losses import regression
from trl_unlearn.ops.squashed import normal_log_density

# The metrics that are shown in the units of the rewards. Losses stay as the optimiser sees them.
VALUE_TAGS = ("train/q_value", "train/correction_size")


class SacSettings(NamedTuple):
    """Without `uses_target` it learns from the sources alone, as DARC does."""

    lr: float
    tau: float = 0.005
    temperature: float = 0.1
    target_entropy: float = -1.0
    weight_decay: float = 0.0
    correction_lr: float = 1e-2
    shrinkage: float = 0.01
    uses_target: bool = True


class Minibatch(NamedTuple):
    """The rows of one update, `[members, 1 or 2, rows, ...]`: the target's, then any sources'.

    The first three have the observation and the next observation on their second axis.
    """

    both_features: Tensor
    noise: Tensor
    log_normal: Tensor
    features: Tensor
    next_features: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    weight: Tensor


class Passes(NamedTuple):
    """The passes for one number of rows. The critics have a base, and then any correction."""

    actor: ActorPass
    critics: list[TwinPass]
    target_critics: list[TwinPass]


class SacLearner:
    """Updates every member's critics, actor and temperature together, from the same rows."""

    def __init__(self, networks: ActorCritic, settings: SacSettings, graphs: bool = False) -> None:
        self._networks, self._settings, critics = networks, settings, networks.critics
        self._target_critics = copy.deepcopy(critics)
        lr, decay = settings.lr, settings.weight_decay
        self._actor = MemberAdam(networks.actor, lr, weight_decay=decay)
        self._temperature = MemberAdam(networks.log_temperature, lr)
        self._stages = [MemberAdam(critics.base, lr, weight_decay=decay)]
        self._targets = [flatten_weights(self._target_critics.base)]
        if critics.correction and self._target_critics.correction:
            self._stages.append(MemberAdam(critics.correction, settings.correction_lr))
            self._targets.append(flatten_weights(self._target_critics.correction))
        self._generators = [generator(seed, "updates") for seed in networks.seeds]
        self._passes = functools.cache(self._make_passes)
        self._run = Graphed(self._update, networks.centre.device) if graphs else self._update

    def _make_passes(self, rows: int) -> Passes:
        def stages(critics: TwinCritics) -> list[TwinPass]:
            listed = (critics.base, True), (critics.correction, critics.corrects_actions)
            size = len(self._networks.centre)
            return [TwinPass(each, rows, size, reads) for each, reads in listed if each]

        networks = self._networks
        actor = ActorPass(networks.actor, rows)
        return Passes(actor, stages(networks.critics), stages(self._target_critics))

    def update(self, target: Batch, sources: Sequence[Weighted], updates: int) -> dict[str, Tensor]:
        parts = [Weighted(target), *sources] if self._settings.uses_target else list(sources)
        _, rows, size = target.action.shape
        shape = updates, 2, len(parts) * rows // updates, size
        noise = np.stack([rng.standard_normal(shape, np.float32) for rng in self._generators], 1)
        return self._run(parts, torch.from_numpy(noise).to(target.action.device))

    @torch.inference_mode()
    def _update(self, parts: Sequence[Weighted], noise: Tensor) -> dict[str, Tensor]:
        passes = self._passes(noise.shape[3])
        steps = [self._step(passes, rows, len(parts)) for rows in self._minibatches(parts, noise)]
        means = {
            tag: torch.stack([m[tag] for m in steps], 1).flatten(2).mean(2) for tag in steps[0]
        }
        values = (tag for tag in means if tag in VALUE_TAGS)
        means["train/entropy"].neg_()
        return means | {tag: self._networks.in_users_units(means[tag]) for tag in values}

    def _minibatches(self, parts: Sequence[Weighted], noise: Tensor) -> list[Minibatch]:
        """Split each part's rows evenly among the updates, which are the first axis of `noise`."""

        def pooled(column: Callable[[Batch], Tensor]) -> Tensor:
            return by_update([column(rows) for rows, _ in parts])

        def by_update(columns: Sequence[Tensor]) -> Tensor:
            split = [each.unflatten(1, (len(noise), 1, -1)) for each in columns]
            return torch.cat(split, 3).transpose(0, 1)

        networks = self._networks
        now = pooled(lambda rows: networks.features(rows.observation))
        following = pooled(lambda rows: networks.features(rows.next_observation))
        columns = (
            torch.cat([now, following], 2),
            noise,
            normal_log_density(noise),
            now,
            following,
            pooled(lambda rows: networks.scaled_actions(rows.action)),
            pooled(lambda rows: networks.scaled_rewards(rows.reward)),
            pooled(lambda rows: rows.discount),
            by_update([torch.ones_like(rows.reward) if w is None else w for rows, w in parts]),
        )
        return [Minibatch(*own) for own in zip(*columns, strict=True)]

    def _step(self, passes: Passes, rows: Minibatch, parts: int) -> dict[str, Tensor]:
        temperature = self._temperature.weights[:, None, :1].exp() * self._settings.temperature
        actions, log_densities = passes.actor.sample(
            rows.both_features, rows.noise, rows.log_normal
        )
        action, next_action = actions.chunk(2, 1)
        log_density, next_log_density = log_densities.chunk(2, 1)

        # The critics regress on the soft TD target.
        next_q = _sum([stage(next_action, rows.next_features) for stage in passes.target_critics])
        next_value = next_q.amin(1, keepdim=True).sub_(temperature * next_log_density)
        td_target = next_value.mul_(rows.discount).add_(rows.reward)
        gradients, metrics = self._fit_critics(passes.critics, rows, td_target, parts)

        # The actor climbs the lesser critic, plus the entropy.
        q_values = _sum([stage(action) for stage in passes.critics])
        least = q_values.amin(1, keepdim=True)
        is_least = (q_values == least).float()
        grad_q = _sum([s.action_gradient(is_least) for s in passes.critics if s.reads_action])
        self._actor.unclipped_step(passes.actor.weight_gradient(grad_q, temperature))

        # The temperature rises while the entropy is below its target.
        minus_entropy = log_density.mean(2)
        excess = -self._settings.target_entropy * action.shape[-1] - minus_entropy
        self._temperature.unclipped_step(padded(excess))

        for adam, gradient, target in zip(self._stages, gradients, self._targets, strict=True):
            adam.unclipped_step(gradient)
            target.lerp_(adam.weights, self._settings.tau)
        more = {"train/temperature": temperature, "train/entropy": minus_entropy[..., None]}
        return metrics | more | {"train/q_value": least}

    def _fit_critics(
        self, stages: Sequence[TwinPass], rows: Minibatch, td_target: Tensor, parts: int
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Return each stage's gradient, and the metrics."""
        base_q = stages[0](rows.action, rows.features)
        if len(stages) == 1:
            loss, gradient = regression(base_q, td_target, "mse", rows.weight)
            return [stages[0].weight_gradient(gradient)], {"train/loss": loss}

        # RWT fits the base to the sources' rows, and the correction to its error on the target's.
        in_target = torch.zeros_like(rows.weight)
        in_target[..., : in_target.shape[-1] // parts] = 1
        in_sources = (1 - in_target) * rows.weight * (parts / (parts - 1))
        base_loss, at_base = regression(base_q, td_target, "mse", in_sources)
        correction = stages[1](rows.action, rows.features)
        loss, gradient = regression(correction, td_target - base_q, "mse", in_target * parts)
        # It is shrunk on all rows, so that where the target has not been, the base decides.
        gradient += correction * (2 * self._settings.shrinkage / correction.shape[-1])
        size = (correction.square() * in_target * parts).mean(-1, keepdim=True).sqrt()
        return [stages[0].weight_gradient(at_base), stages[1].weight_gradient(gradient)], {
            "train/base_loss": base_loss,
            "train/correction_loss": loss,
            "train/correction_size": size,
        }

    def sync_target_network(self) -> None:
        for adam, target in zip(self._stages, self._targets, strict=True):
            target.copy_(adam.weights)

    def weights(self, member: int) -> dict[str, Tensor]:
        return self._networks.member_weights(member)

    def _optimisers(self, member: int) -> dict[str, tuple[MemberAdam, int | slice]]:
        own = {"actor": (self._actor, member), "temperature": (self._temperature, member)}
        stages = zip(("critics", "corrections"), self._stages, strict=False)
        return {**own, **{name: (adam, twins_of(member)) for name, adam in stages}}

    def member_state(self, member: int) -> State:
        optimisers = self._optimisers(member).items()
        return {
            "weights": self.weights(member),
            "target_critics": self._target_critics.member_weights(member),
            "optimisers": {name: adam.member_state(at) for name, (adam, at) in optimisers},
            "generator": self._generators[member].bit_generator.state,
        }

    def load_member_state(self, member: int, state: State) -> None:
        copy_into(self.weights(member), state["weights"])
        copy_into(self._target_critics.member_weights(member), state["target_critics"])
        for name, (adam, at) in self._optimisers(member).items():
            adam.load_member_state(at, state["optimisers"][name])
        self._generators[member].bit_generator.state = state["generator"]


def _sum(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)
