"""RWT-DQN on your own environment, with your own network and a callback."""

import gymnasium as gym
from torch import nn

import trl_unlearn


class Thermostat(gym.Env):
    """Turn the heating down, leave it or turn it up. The reward is highest at `liked`."""

    def __init__(self, liked=7):
        self.observation_space = gym.spaces.Discrete(10)
        self.action_space = gym.spaces.Discrete(3, start=-1)
        self.liked = liked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.steps = int(self.np_random.integers(10)), 0
        return self.level, {}

    def step(self, action):
        reward = -abs(self.level - self.liked) / 10
        self.level, self.steps = min(max(self.level + action, 0), 9), self.steps + 1
        return self.level, reward, False, self.steps == 20, {}


def network(input_shape, outputs):
    return nn.Sequential(nn.Linear(input_shape[0], 32), nn.Tanh(), nn.Linear(32, outputs))


def report(progress):
    if progress.step % 200 == 0:
        print(progress.step, round(progress.metrics["eval/return"], 2))


run = trl_unlearn.train(
    {
        "steps": 1000,
        "lr": 1e-2,
        "gamma": 0.9,
        "dqn": {"warmup": 40, "train_every": 4, "updates": 4, "target_every": 20},
        "eval": {"every": 200},
    },
    env=Thermostat,
    source=Thermostat(liked=3),  # A simulator with the wrong taste.
    network=network,
    callback=report,
)
agent = trl_unlearn.load(run, network=network)
print("actions by level:", [agent.act(level) for level in range(10)])
