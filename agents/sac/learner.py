"""The trainer's SAC update: the gradient of `trl_unlearn.nn.SACLoss`, derived by hand."""

import copy
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.agents.nn.optimiser import MemberAdam, flatten_weights
from trl_unlearn.agents.sac.networks import ActorCritic, TwinCritics, twins_of
from trl_unlearn.agents.sac.passes import ActorPass, TargetPass, TwinPass
from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.graphs import Graphed
from trl_unlearn.core.records import Batch, Weighted
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.ops.squashed import normal_log_density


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

    The first three have the observation and the next observation on their second axis. `weights`
    has each row's weight in the mean loss of each of the critics' stages.
    """

    features: Any
    noise: Any
    log_normal: Any
    action: Any
    reward: Any
    discount: Any
    weights: Any


class Passes(NamedTuple):
    """The passes for one number of rows. The critics have a base, and then any correction."""

    actor: ActorPass
    critics: list[TwinPass]
    target_critics: list[TargetPass]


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
        device = networks.centre.device
        self._backend = Backend(device if graphs or device.type != "cpu" else None)
        self._log_temperature = self._backend.view(self._temperature.weights[:, None, :1])
        self._at_temperature = torch.zeros_like(self._temperature.weights)
        self._excess = self._backend.view(self._at_temperature[:, 0])
        self._passes = functools.cache(self._make_passes)
        self._run = Graphed(self._update, device) if graphs else self._update

    def _make_passes(self, rows: int) -> Passes:
        networks, backend = self._networks, self._backend

        def stages(critics: TwinCritics) -> list[tuple[Any, ...]]:
            listed = (critics.base, True), (critics.correction, critics.corrects_actions)
            return [(each, rows, networks.size, reads, backend) for each, reads in listed if each]

        return Passes(
            ActorPass(networks.actor, rows, backend),
            [TwinPass(*each) for each in stages(networks.critics)],
            [TargetPass(*each) for each in stages(self._target_critics)],
        )

    def update(self, target: Batch, sources: Sequence[Weighted], updates: int) -> dict[str, Tensor]:
        parts = [Weighted(target), *sources] if self._settings.uses_target else list(sources)
        rows, size = target.action.shape[1], self._networks.size
        shape = updates, 2, len(parts) * rows // updates, size
        noise = np.stack([rng.standard_normal(shape, np.float32) for rng in self._generators], 1)
        with np.errstate(all="ignore"):  # The trainer reports a metric that is not finite.
            return self._run(parts, torch.from_numpy(noise).to(target.action.device))

    @torch.inference_mode()
    def _update(self, parts: Sequence[Weighted], noise: Tensor) -> dict[str, Tensor]:
        passes, columns = self._passes(noise.shape[3]), self._columns(parts, noise)
        minibatches = zip(*map(self._backend.view, columns), strict=True)
        steps = [self._step(passes, Minibatch(*rows)) for rows in minibatches]
        stacked = (self._backend.stack(each) for each in zip(*steps, strict=True))
        return self._metrics(columns.weights, *map(torch.as_tensor, stacked))

    def _columns(self, parts: Sequence[Weighted], noise: Tensor) -> Minibatch:
        """Split each part's rows evenly among the updates, which become the first axis."""

        def pooled(columns: Iterable[Tensor]) -> Tensor:
            split = [each.unflatten(1, (len(noise), 1, -1)) for each in columns]
            return torch.cat(split, 3).transpose(0, 1)

        networks, batches = self._networks, [rows for rows, _ in parts]
        now = pooled(networks.features(rows.observation) for rows in batches)
        following = pooled(networks.features(rows.next_observation) for rows in batches)
        weights = pooled(torch.ones_like(rows.reward) if w is None else w for rows, w in parts)
        if networks.critics.correction is None:
            weights = weights / weights.shape[-1]
        else:  # RWT fits the base to the sources' rows, and the correction to the target's.
            own, weights = weights.shape[-1] // len(parts), weights.repeat(1, 1, 2, 1)
            weights[:, :, 0, :own] = weights[:, :, 1, own:] = 0
            weights[:, :, 0] /= own * (len(parts) - 1)
            weights[:, :, 1] /= own
        return Minibatch(
            torch.cat([now, following], 2),
            noise,
            normal_log_density(noise),
            pooled(networks.scaled_actions(rows.action) for rows in batches),
            pooled(networks.scaled_rewards(rows.reward) for rows in batches),
            pooled(rows.discount for rows in batches),
            weights,
        )

    def _step(self, passes: Passes, rows: Minibatch) -> tuple[Any, ...]:
        """Take one gradient step, and return what `_metrics` takes."""
        xp, settings, (base, *corrections) = self._backend.xp, self._settings, passes.critics
        temperature = settings.temperature * xp.exp(self._log_temperature)
        actions, log_densities = passes.actor.sample(rows.features, rows.noise, rows.log_normal)
        features, next_features = rows.features[:, :1], rows.features[:, 1:]
        share = 1 / log_densities.shape[-1]
        for stage in passes.critics:
            stage.forward(features, rows.action, actions[:, :1])

        # The critics regress on the soft TD target.
        next_q = _sum([stage(next_features, actions[:, 1:]) for stage in passes.target_critics])
        next_value = xp.minimum(next_q[:, :1], next_q[:, 1:]) - temperature * log_densities[:, 1:]
        fits = [base.taken - (rows.reward + rows.discount * next_value)]
        base.at_taken[...] = 2 * rows.weights[:, :1] * fits[0]
        for stage in corrections:
            # It is shrunk on all rows, so that where the target has not been, the base decides.
            shrinking = settings.shrinkage * share * stage.taken
            fits += [fits[0] + stage.taken, stage.taken * stage.taken]
            stage.at_taken[...] = 2 * (rows.weights[:, 1:] * fits[1] + shrinking)

        # The actor climbs the lesser critic, plus the entropy.
        q_values = _sum([stage.drawn for stage in passes.critics])
        least = xp.minimum(q_values[:, :1], q_values[:, 1:])
        at_actions = []
        for stage, adam, target in zip(passes.critics, self._stages, self._targets, strict=True):
            stage.at_drawn[...] = q_values == least
            gradient, at_action = stage.backward()
            at_actions += [at_action] * stage.reads_action
            adam.unclipped_step(gradient)
            target.lerp_(adam.weights, settings.tau)
        gradient = passes.actor.backward(_sum(at_actions) * share, temperature * share)
        self._actor.unclipped_step(gradient)

        # The temperature rises while the entropy is below its target.
        entropy = log_densities[:, 0].sum(-1) * -share
        self._excess[...] = entropy - settings.target_entropy * actions.shape[-1]
        self._temperature.unclipped_step(self._at_temperature)
        return temperature[:, 0, 0], entropy, least[:, 0], *fits

    def _metrics(
        self, weights: Tensor, temperature: Tensor, entropy: Tensor, least: Tensor, *fits: Tensor
    ) -> dict[str, Tensor]:
        """Return the metrics of stacked updates. Losses stay as the optimiser sees them."""

        def mean(by_twin: Tensor, stage: int) -> Tensor:
            return (by_twin.mean(2) * weights[:, :, stage]).contiguous().sum(-1).T

        in_users_units, loss = self._networks.in_users_units, mean(fits[0].square(), 0)
        metrics = {"train/temperature": temperature.T, "train/entropy": entropy.T}
        metrics["train/q_value"] = in_users_units(least.contiguous().mean(-1).T)
        if len(fits) == 1:
            return metrics | {"train/loss": loss}
        return metrics | {
            "train/base_loss": loss,
            "train/correction_loss": mean(fits[1].square(), 1),
            "train/correction_size": in_users_units(mean(fits[2], 1).sqrt()),
        }

    def sync_target_network(self) -> None:
        """Copy all of the critics' weights: a start has replaced even the frozen ones."""
        follow = self._target_critics.parameters(), self._networks.critics.parameters()
        for target, online in zip(*follow, strict=True):
            target.detach().copy_(online.detach())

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


def _sum(terms: Sequence[Any]) -> Any:
    return functools.reduce(operator.add, terms)
