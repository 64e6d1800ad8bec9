"""A small task with physics, logs of people in it, and short runs that align the two."""

import gymnasium as gym
import numpy as np
from forgetting_helpers import write_csv

from trl_unlearn.alignment.fitting import fit_gap
from trl_unlearn.alignment.gap import Mover
from trl_unlearn.alignment.scales import Encoding
from trl_unlearn.alignment.simulator import Simulator
from trl_unlearn.alignment.source_model import SourceModel
from trl_unlearn.alignment.survey import random_play
from trl_unlearn.core.codecs import Codecs


class Puck(gym.Env):
    """A puck on a line, paid for nearing the middle. It falls off at either end.

    `unit` scales what it shows, and `pay` its rewards.
    """

    action_space = gym.spaces.Discrete(3)

    def __init__(self, wind=0.0, motor=0.1, noise=0.0, unit=1.0, pay=1.0):
        self.wind, self.motor, self.noise, self.unit, self.pay = wind, motor, noise, unit, pay
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.np_random.uniform(-0.6, 0.6, 2) * [1, 0.2], 0
        return self.shown(), {}

    def shown(self):
        return (self.unit * self.state).astype(np.float32)

    def step(self, action):
        place, speed = self.state
        push = self.motor * (action - 1) + self.wind + self.noise * self.np_random.normal()
        self.state, self.time = np.array([place + speed + push, 0.5 * speed + push]), self.time + 1
        reward = self.pay * (abs(place) - abs(self.state[0]))
        return self.shown(), reward, bool(abs(self.state[0]) > 1), self.time >= 10, {}


class SettablePuck(Puck):
    def set_observation(self, observation):
        self.state = observation.astype(float) / self.unit


class KnownPuck(SettablePuck):
    """It also gives its own reward and ending as functions, so no network is fitted."""

    def reward_of(self, observations, _actions, reached):
        return self.pay * (abs(observations[:, 0]) - abs(reached[:, 0])) / self.unit

    def ends_at(self, observations):
        return abs(observations[:, 0]) > self.unit


def codecs_of(env):
    return Codecs.from_spaces(env.observation_space, env.action_space)


def play(env, steps, seed=0):
    return random_play(env, codecs_of(env), steps, 0.9, seed)


def source_model(env, rows=600, waves=0):
    codecs = codecs_of(env)
    simulator = Simulator(env, codecs, "the source", 0.9)
    return SourceModel.fit(Encoding(codecs), simulator, play(env, rows), waves, 0)


def fitted(model, target, rows=400):
    """The comparison of a target's steps with the source, and the fit to it."""
    compared = model.compare(play(target, rows, 1), 0)
    return compared, fit_gap(model, compared, rows // 2)


def mover(model, target, rows=400):
    bounds = codecs_of(target).observations.bounds
    return Mover(model, fitted(model, target, rows)[1].gap(), bounds, 0.9)


def people_rows(people, first=0, **physics):
    """One episode of random play for each of the people `p0`, `p1`, and so on."""
    env, rows = Puck(**{"wind": 0.05, "noise": 0.005} | physics), []
    for person in range(first, first + people):
        (seen, _), rng, ends = env.reset(seed=person), np.random.default_rng(person), [False]
        while not any(ends):
            reached, reward, *ends, _ = env.step(action := int(rng.integers(3)))
            cells = {"obs_0": seen[0], "obs_1": seen[1], "action": action, "reward": reward}
            cells |= {"next_obs_0": reached[0], "next_obs_1": reached[1], "terminated": ends[0]}
            rows.append({"user_id": f"p{person}", "episode": person} | cells)
            seen = reached
    return rows


def aligned(path, rows):
    """The settings of a short `exact_aligned` run on these rows."""
    return {
        "method": "aligned",
        "steps": 96,
        "batch_size": 8,
        "network.hidden": [12],
        "dqn": {"warmup": 10, "train_every": 7, "updates": 2, "target_every": 17, "n_step": 2},
        "transfer": {"source.id": "align_helpers:KnownPuck", "survey": 256},
        "data.path": str(write_csv(path, rows)),
        "eval": {"every": 48, "episodes": 2},
        "log.every": 24,
        "checkpoint.every": 33,
    }
