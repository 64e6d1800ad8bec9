"""How SAC acts: on its actor's mean, with its noise in training, or as an ensemble of shards."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.agents.nn.quick import QuickPerceptron
from trl_unlearn.agents.sac.networks import ActorCritic
from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.policy_module import PolicyModule
from trl_unlearn.ops.squashed import LEAST_LOG_STD, MOST_LOG_STD

# The shards whose actions an ensemble considers, since every shard's critics value each of them.
MOST_CANDIDATES = 32


class ActorPolicy:
    """Takes each member's most likely action. A `quick` actor is for one thread only."""

    def __init__(self, networks: ActorCritic, quick: QuickPerceptron | None = None) -> None:
        self.networks, self._quick = networks, quick
        self._centre, self._reach, self._places = (
            each.cpu().numpy() for each in (networks.centre, networks.reach, networks.places)
        )

    def gaussian(self, observations: Array) -> tuple[Array, Array]:
        """Return the means and the log standard deviations, before any squashing."""
        if self._quick:
            outputs = self._quick(observations)
        else:
            with torch.inference_mode():
                rows = torch.from_numpy(observations).to(self.networks.centre.device)
                outputs = self.networks.actor(self.networks.features(rows)).cpu().numpy()
        return outputs[..., : self.networks.size], outputs[..., self.networks.size :]

    def in_env_units(self, action: Array) -> Array:
        """Do what the networks' own does, in NumPy."""
        whole = action[..., self._places] if self.networks.has_fixed else action
        actions: Array = self._centre + self._reach * whole
        return actions

    def act(self, observations: Array, step: int = 0) -> Array:
        return self.in_env_units(np.tanh(self.gaussian(observations)[0]))

    def module(self) -> PolicyModule:
        return ActorModule(self.networks)


class ActorModule(PolicyModule):
    """Acts on one member's mean or, among shards, on the candidate that their critics like best.

    The mean of two good actions may be a bad one, so it is only one of the candidates.
    """

    def __init__(self, networks: ActorCritic) -> None:
        super().__init__()
        self.networks = networks

    def forward(self, rows: Tensor, step: Tensor | None) -> Tensor:
        networks, members = self.networks, len(self.networks.seeds)
        features = networks.features(rows.expand(members, -1, -1))
        actions = networks.best_action(features)
        return networks.in_env_units(actions[0] if members == 1 else self.choose(features, actions))

    def choose(self, features: Tensor, actions: Tensor) -> Tensor:
        candidates = torch.cat([actions.mean(0, keepdim=True), actions[:MOST_CANDIDATES]])
        best = torch.stack([self.value(features, each) for each in candidates.unbind()]).argmax(0)
        return candidates.gather(0, best[None, :, None].expand_as(candidates[:1]))[0]

    def value(self, features: Tensor, action: Tensor) -> Tensor:
        """Return the mean of every member's critics, in the user's units."""
        q_values = self.networks.critics(features, action.expand(len(features), -1, -1))
        return self.networks.in_users_units(q_values.mean(1)).mean(0)


class EnsemblePolicy:
    """One agent, `[1, n, size]`, whose members are shards."""

    def __init__(self, networks: ActorCritic) -> None:
        self._module = ActorModule(networks)

    @torch.inference_mode()
    def act(self, observations: Array, step: int = 0) -> Array:
        rows = torch.from_numpy(observations[0]).to(self._module.networks.centre.device)
        actions: Array = self._module.forward(rows, None).cpu().numpy()[None]
        return actions

    def module(self) -> PolicyModule:
        return self._module


class ActorSampling:
    """Samples from the actor, or uniformly with the chance `uniform(steps)`.

    Its noise is a number for each entry of the action, and then a 1 if those are a uniform action
    in [-1, 1], or a 0 if they are standard normal.
    """

    def __init__(self, policy: ActorPolicy, uniform: Callable[[Array], Array]) -> None:
        self._policy, self._uniform = policy, uniform

    def draw(self, generators: Sequence[np.random.Generator], steps: Array, copies: int) -> Array:
        shape = len(steps), copies, self._policy.networks.size + 1
        normal = np.concatenate([rng.standard_normal(shape) for rng in generators], 1)
        even = np.vectorize(math.erf, otypes=[float])(normal / math.sqrt(2))
        is_uniform = (even[..., -1:] + 1) / 2 < self._uniform(steps)[:, None, None]
        noise = np.where(is_uniform, even, normal)[..., :-1]
        return np.concatenate([noise, is_uniform], -1, dtype=np.float32)

    def act(self, observe: Callable[[], Array], noise: list[Any]) -> list[Any]:
        actions: list[Any] = self.act_batched(
            observe(), np.array(noise, np.float32), Backend()
        ).tolist()
        return actions

    def act_batched(self, observations: Any, noise: Any, backend: Backend) -> Any:
        policy, networks, xp = self._policy, self._policy.networks, backend.xp
        if backend.device is None:
            mean, log_std = policy.gaussian(observations)
        else:
            mean, log_std = networks.actor(networks.features(observations)).chunk(2, -1)
        own = noise.reshape(*mean.shape[:2], -1)
        std = xp.exp(log_std.clip(LEAST_LOG_STD, MOST_LOG_STD))
        action = xp.where(own[..., -1:] > 0, own[..., :-1], xp.tanh(mean + std * own[..., :-1]))
        scaling = policy if backend.device is None else networks
        return scaling.in_env_units(action).reshape(len(noise), -1)

    def level(self, step: int) -> float:
        return float(self._uniform(np.array(step)))
