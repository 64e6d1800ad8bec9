"""RWT in a plain PyTorch loop, on a grid whose simulator pays the wrong rewards."""

import argparse
import random

import torch
from gymnasium.spaces import flatdim
from gymnasium.wrappers import FlattenObservation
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

target_env = FlattenObservation(RandomRewardGrid())
source_env = FlattenObservation(RandomRewardGrid(shift=0.5))
size, actions = flatdim(target_env.observation_space), flatdim(target_env.action_space)
base = QNetwork(size, actions, hidden=[256], dueling=True)
correction = QNetwork(size, actions, hidden=[], start_at_zero=True)
combined = RWTQNetwork(base, correction)
loss_fn = DQNLoss(base, gamma=1.0) if args.no_source else RWTLoss(combined, gamma=1.0)
optimiser = torch.optim.Adam(loss_fn.parameters(), lr=3e-3)


def play(env, epsilon):
    """Return one epsilon-greedy episode, with TorchRL's keys."""
    (state, _), steps, done = env.reset(seed=random.getrandbits(32)), [], False
    while not done:
        if random.random() < epsilon:
            action = random.randrange(actions)
        else:
            action = int(loss_fn.network(torch.tensor(state)).argmax())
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
        batch = sample(target)
        loss = loss_fn(batch) if args.no_source else loss_fn(target=batch, source=sample(source))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    loss_fn.sync_target_network()
    if episode % 25 == 0 or episode == args.episodes:
        total = sum(play(target_env, 0.0)["next", "reward"].sum() for _ in range(200))
        print(f"episode {episode}: return {total / 200:.2f}")
