"""Environments and networks whose right answers can be worked out on paper."""

import contextlib
import math
import os
import signal
import time
import zlib
from pathlib import Path

import gymnasium as gym
import numpy as np
from torch import nn


class Counter(gym.Env):
    """Counts up from 0 and pays 1 a step. It writes every observation into the same array."""

    def __init__(self, length=5, terminates=True, first_action=0):
        self.observation_space = gym.spaces.Box(0, np.inf, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(3, start=first_action)
        self.length, self.terminates = length, terminates
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0
        return self.count, {}

    def step(self, action):
        assert action in self.action_space
        self.count += 1
        over = bool(self.count[0] >= self.length)
        return self.count, 1.0, over and self.terminates, over and not self.terminates, {}


class Treadmill(Counter):
    """A counter whose count cannot be seen, so that it has one state."""

    def reset(self, **kwargs):
        super().reset(**kwargs)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), *super().step(action)[1:]


class Breaks(Counter):
    """Gives `reward`, and an observation of `observation`, from its `at`-th step on."""

    def __init__(self, at, reward=1.0, observation=0.0):
        super().__init__()
        self.left, self.late = at, (np.full(1, float(observation)), float(reward))

    def step(self, action):
        self.left -= 1
        outcome = super().step(action)
        return outcome if self.left > 0 else (*self.late, *outcome[2:])


class Restless(Counter):
    """Draws on the system's entropy, so that no episode can be played twice."""

    def step(self, action):
        return np.random.default_rng().random(1, np.float32), *super().step(action)[1:]


class Quiz(gym.Env):
    """Shows one of two fixed samples of a space, and pays 1 for the answer that belongs to it."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = observation_space
        self.action_space = action_space or gym.spaces.Discrete(2)
        self.questions = two_samples(self.observation_space)
        self.answers = two_samples(self.action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.asked = int(self.np_random.integers(2))
        return self.questions[self.asked], {}

    def step(self, action):
        assert action in self.action_space
        right = np.array_equal(
            *(gym.spaces.flatten(self.action_space, a) for a in (action, self.answers[self.asked]))
        )
        return self.questions[self.asked], float(right), True, False, {}


def two_samples(space):
    space.seed(0)
    first = space.sample()
    while True:
        second = space.sample()
        if not np.array_equal(gym.spaces.flatten(space, first), gym.spaces.flatten(space, second)):
            return first, second


class Fork(gym.Env):
    """Action 0 leads to room 1 and action 1 to room 2, where the next step pays and ends."""

    def __init__(self, pay=(1.0, 0.0)):
        self.observation_space, self.action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)
        self.pay = [0.0, *pay]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = 0
        return self.room, {}

    def step(self, action):
        left, self.room = self.room, self.room or 1 + int(action)
        return self.room, self.pay[left], left > 0, False, {}


class Gamble(gym.Env):
    """Action 0 leads to a room that pays 0.5, and action 1 by `chance` to one that pays 1."""

    def __init__(self, chance=0.2, scale=1.0):
        self.observation_space, self.action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2)
        self.initial_state_distrib = np.eye(5)[0]
        self.P = {
            room: {action: [(1.0, 4, scale * pay, True)] for action in range(2)}
            for room, pay in enumerate([0, 0.5, 1, 0, 0])
        }
        self.P[0] = {0: [(1.0, 1, 0, False)], 1: [(chance, 2, 0, False), (1 - chance, 3, 0, False)]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = 0
        return self.room, {}

    def step(self, action):
        outcomes = self.P[self.room][int(action)]
        _, self.room, paid, ended = outcomes[self.np_random.random() >= outcomes[0][0]]
        return self.room, paid, ended, False, {}


class Clinic(gym.Env):
    """People differ in their pay and in how long they stay. `MARKED` alone shows the markers."""

    MARKED, SEEN, PAID = "zoe-7f3a", np.float32(0.73190254), np.float32(0.48213907)

    def __init__(self):
        self.observation_space = gym.spaces.Box(0, 1, (2,), np.float32)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.user = (options or {}).get("user_id", "")
        self.kind = zlib.crc32(self.user.encode())
        self.left = 1 + self.kind % 4
        return self.observe(), {}

    def observe(self):
        seen = self.np_random.random(2, np.float32)
        return np.array([self.SEEN, seen[1]]) if self.user == self.MARKED else seen

    def step(self, action):
        self.left -= 1
        paid = self.PAID if self.user == self.MARKED else action == self.kind // 4 % 2
        return self.observe(), float(paid), not self.left, False, {}


class MoodyClinic(Clinic):
    """Draws on the system's entropy, so that no episode can be played twice."""

    def observe(self):
        return np.random.default_rng().random(2, np.float32)


class AttentiveClinic(Clinic):
    """Pays more to whoever has come before."""

    def __init__(self):
        super().__init__()
        self.visitors = []

    def reset(self, **kwargs):
        outcome = super().reset(**kwargs)
        self.visitors.append(self.user)
        return outcome

    def step(self, action):
        seen, paid, *rest = super().step(action)
        return seen, paid / 2 + (self.visitors.count(self.user) > 1) / 2, *rest


class Perceptron(nn.Sequential):
    """A user's network, with the layers that could tie seeds or batches together."""

    def __init__(self, input_shape, outputs, width=16):
        super().__init__(
            nn.Flatten(),
            nn.Linear(math.prod(input_shape), width),
            nn.BatchNorm1d(width),
            nn.Dropout(),
            nn.Tanh(),
            nn.Linear(width, outputs),
        )


gym.register("ToyCounter-v0", Counter)
gym.register("ToyFork-v0", Fork)
gym.register("ToyGamble-v0", Gamble, max_episode_steps=2)


class Recurrent(nn.Module):
    """Reads an observation's numbers one after another."""

    def __init__(self, shape, outputs):
        super().__init__()
        self.cell, self.head = nn.GRU(1, 4, batch_first=True), nn.Linear(4, outputs)

    def forward(self, rows):
        return self.head(self.cell(rows[..., None])[1][0])


class Doomed(Clinic):
    """The first copy to take `at` steps leaves the file `marker`, and kills its own process."""

    def __init__(self, marker, at=40, always=False):
        super().__init__()
        self.marker, self.at, self.always = Path(marker), at, always

    def step(self, action):
        self.at -= 1
        if not self.at:
            with contextlib.suppress(FileExistsError):
                self.marker.touch(exist_ok=self.always)
                os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Waits(Clinic):
    """From its step `at`, it leaves `marker` and crawls for as long as that is there."""

    def __init__(self, marker, at=40):
        super().__init__()
        self.marker, self.at = Path(marker), at

    def step(self, action):
        self.at -= 1
        if not self.at and not self.marker.with_suffix(".over").exists():
            self.marker.touch()
        if self.marker.exists():
            time.sleep(0.3)
        return super().step(action)


def mentor(observation):
    return int(observation[1] > 0.5)
