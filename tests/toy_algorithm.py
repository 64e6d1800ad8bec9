"""An off-policy algorithm with continuous actions and no Q-values, and tasks for it."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from trl_unlearn.agents.nn.features import Features
from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import copy_into
from trl_unlearn.methods.rl.networks import build_features
from trl_unlearn.training.update_schedule import UpdateSchedule


class Aim(gym.Env):
    """Pays up to 1 a step for an action near the point that it shows, plus `offset`."""

    observation_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, reach=2.0, offset=0.0):
        self.action_space, self._offset = gym.spaces.Box(-reach, reach, (2, 1)), offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left = self.np_random.integers(3, 6)
        return self._show(), {}

    def step(self, action):
        assert action in self.action_space
        miss = np.square(action[:, 0] - self._point - self._offset).sum()
        self._left -= 1
        return self._show(), float(np.exp(-miss)), not self._left, False, {}

    def _show(self):
        self._point = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self._point


class Drift(gym.Env):
    """A point that each action moves, for 5 steps."""

    observation_space = action_space = gym.spaces.Box(-9, 9, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self._steps = self.np_random.uniform(-1, 1, 2), 0
        return self.point, {}

    def step(self, action):
        self.point, self._steps = self.point + action, self._steps + 1
        return self.point, self.point[0], False, self._steps == 5, {}


class BatchedDrift:
    env, backend, length, draws, has_catastrophes, is_exact = Drift(), Backend(), 5, 0, False, True

    def begin(self, seed):
        return [*self.env.reset(seed=seed)[0], 0, 0], self.env.np_random

    def observe(self, state):
        return state[:2].T

    def step(self, state, action, noise):
        point, steps = state[:2] + action.T, state[2] + 1
        return np.array([*point, steps, state[3] + point[0]]), point[0], steps < 0, steps == 5

    def catastrophes(self, state, reached):
        return 0 * state[0]


class Actors(nn.Module):
    """A linear actor for each member, which acts on `[members, n, size]`."""

    def __init__(self, codecs, seeds, features):
        super().__init__()
        codec = codecs.observations
        self.features = features
        shape = codec.feature_count, *codecs.actions.shape
        drawn = [generator(seed, "actor").normal(0, 0.1, shape) for seed in seeds]
        self.matrices = [torch.tensor(each, dtype=torch.float32) for each in drawn]

    def member_weights(self, member):
        is_scaled = not isinstance(self.features, Features)
        scaling = self.features.member_weights(member) if is_scaled else {}
        return {"matrix": self.matrices[member]} | scaling

    def forward(self, rows):
        paired = zip(self.features(rows), self.matrices, strict=True)
        return torch.stack([(own[..., None] * matrix).sum(1) for own, matrix in paired])

    def act(self, observations, step=0):
        return self(torch.from_numpy(observations)).numpy()


class MeanAction:
    def __init__(self, actors):
        self._actors = actors

    def act(self, observations, step=0):
        members = len(self._actors.matrices)
        return self._actors.act(observations.repeat(members, 0)).mean(0, keepdims=True)


class RewardWeightedRegression:
    """Moves each actor towards the actions that were taken, in proportion to their rewards."""

    def __init__(self, actors, lr):
        self._actors, self._lr = actors, lr

    def update(self, target, sources, updates):
        assert updates == 1
        for rows in (*(source.rows for source in sources), target):
            pull = (rows.action - self._actors(rows.observation)) * rows.reward[..., None]
            features = self._actors.features(rows.observation)
            for matrix, own, towards in zip(self._actors.matrices, features, pull, strict=True):
                matrix += self._lr * (own[..., None] * towards[:, None]).mean(0)
        return {"train/loss": torch.stack([own.square().mean()[None] for own in pull])}

    def sync_target_network(self):
        pass

    def weights(self, member):
        return self._actors.member_weights(member)

    def member_state(self, member):
        return {"weights": self.weights(member)}

    def load_member_state(self, member, state):
        copy_into(self.weights(member), state["weights"])


class GaussianNoise:
    def __init__(self, policy, codec, deviation):
        self._policy, self._codec, self._deviation = policy, codec, deviation

    def draw(self, generators, steps, copies):
        shape = len(steps), copies, *self._codec.shape
        return np.concatenate([rng.normal(0, self._deviation, shape) for rng in generators], 1)

    def act(self, observe, noise):
        return self.act_batched(observe(), np.array(noise), None).tolist()

    def act_batched(self, observations, noise, backend):
        noisy = self._policy.act(observations).reshape(noise.shape) + noise
        return noisy.clip(self._codec.low, self._codec.high).astype(self._codec.dtype)

    def level(self, step):
        return self._deviation


class Toy:
    title, rounding = "Toy", 0

    def describe(self, config, codecs):
        return {"network": {}}

    def networks(self, model, seeds, user_objects, device):
        codecs = Codecs.from_description(model["spaces"])
        return Actors(codecs, seeds, build_features(model, codecs.observations, len(seeds)))

    def start_weights(self, networks, member):
        return [networks.member_weights(member)]

    def schedule(self, config, codecs):
        return UpdateSchedule(3, 2, 9, 1, 1, config.batch_size, buffer_size=19, n_step=1)

    def learner(self, config, networks, *, offline):
        return RewardWeightedRegression(networks, config.lr)

    def policy(self, networks, codecs, *, training):
        return networks

    def ensemble_policy(self, networks, codecs, members):
        return MeanAction(networks)

    def exploration(self, config, policy, codecs, steps, *, in_source):
        return GaussianNoise(policy, codecs.actions, 0.75 if in_source else 0.5)

    def td_errors(self, networks, rows):
        return (rows.action - networks(rows.observation)).norm(dim=-1)
