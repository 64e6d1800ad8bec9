"""RWT in a plain PyTorch loop, on a grid whose simulator pays the wrong rewards."""

import argparse
import random

import gymnasium as gym
import torch
from tensordict import TensorDict

from trl_unlearn.envs import RandomRewardGrid
from trl_unlearn.nn import DQNLoss, QNetwork, RWTLoss, RWTQNetwork

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--episodes", type=int, default=100, help="in the target task")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--no-source", action="store_true", help="plain DQN, to compare with")
args = parser.parse_args()
random.seed(args.seed)
torch.manual_seed(args.seed)

grid = RandomRewardGrid()
target_env = gym.wrappers.FlattenObservation(grid)
source_env = gym.wrappers.FlattenObservation(RandomRewardGrid(shift=0.5))
size, actions = gym.spaces.flatdim(grid.observation_space), gym.spaces.flatdim(grid.action_space)
base = QNetwork(size, actions, hidden=[256], dueling=True)
correction = QNetwork(size, actions, hidden=[], start_at_zero=True)
combined = RWTQNetwork(base, correction)
loss_fn = DQNLoss(base, gamma=1.0) if args.no_source else RWTLoss(combined, gamma=1.0)
network = loss_fn.network
optimiser = torch.optim.Adam(network.parameters(), lr=3e-3)


def play(env, epsilon):
    """Return one epsilon-greedy episode, with TorchRL's keys."""
    (state, _), steps, done = env.reset(seed=random.getrandbits(32)), [], False
    while not done:
        if random.random() < epsilon:
            action = random.randrange(actions)
        else:
            action = int(network(torch.tensor(state)).argmax())
        reached, reward, terminated, truncated, _ = env.step(action)
        outcome = {"observation": reached, "reward": reward, "terminated": terminated}
        steps.append(TensorDict(observation=state, action=action, next=outcome))
        state, done = reached, terminated or truncated
    return TensorDict.stack(steps)


def sample(replay):
    return replay[torch.randint(len(replay), (128,))]


if not args.no_source:
    source = torch.cat([play(source_env, epsilon=1.0) for _ in range(20 * args.episodes)])
episodes = []
for episode in range(1, args.episodes + 1):
    episodes.append(play(target_env, epsilon=max(0.2, 1 - 2 * episode / args.episodes)))
    target = torch.cat(episodes)
    for _ in range(32):
        if args.no_source:
            loss = loss_fn(sample(target))
        else:
            loss = loss_fn(target=sample(target), source=sample(source))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    loss_fn.sync_target_network()
    if episode % 25 == 0 or episode == args.episodes:
        total = sum(play(target_env, 0.0)["next", "reward"].sum() for _ in range(200))
        print(f"episode {episode}: return {total / 200:.2f}")
print(f"random play earns {grid.random_value():.2f}, and the best {grid.optimal_value():.2f}")
