"""RWT with TorchRL's collector and replay buffer, on a grid whose simulator pays wrong rewards."""

import argparse

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import EGreedyModule, QValueActor

import trl_unlearn.envs  # noqa: F401  It registers the grid.
from trl_unlearn.nn import DQNLoss, QNetwork, RWTLoss, RWTQNetwork

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--episodes", type=int, default=100, help="in the target task")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--no-source", action="store_true", help="plain DQN, to compare with")
args = parser.parse_args()
torch.manual_seed(args.seed)

# GymEnv makes the grid's observations and actions one-hot, and the losses take them as they are.
target_env, source_env, eval_env = envs = [
    GymEnv("trl_unlearn/RandomRewardGrid-v0", shift=shift) for shift in (0.0, 0.5, 0.0)
]
for offset, env in enumerate(envs):
    env.set_seed(3 * args.seed + offset)
spec, horizon = target_env.action_spec, target_env.unwrapped.horizon
size, actions = target_env.observation_spec["observation"].shape[0], spec.shape[0]

base = QNetwork(size, actions, hidden=[256], dueling=True)
correction = QNetwork(size, actions, hidden=[], start_at_zero=True)
combined = RWTQNetwork(base, correction)
loss_fn = DQNLoss(base, gamma=1.0) if args.no_source else RWTLoss(combined, gamma=1.0)
optimiser = torch.optim.Adam(loss_fn.parameters(), lr=3e-3)

steps = args.episodes * horizon
greedy = QValueActor(loss_fn.network, in_keys=["observation"], spec=spec)
exploration = EGreedyModule(spec, eps_init=1.0, eps_end=0.2, annealing_num_steps=steps // 2)
policy = TensorDictSequential(greedy, exploration)
collector = Collector(target_env, policy, frames_per_batch=horizon, total_frames=steps)
target, source = (
    ReplayBuffer(storage=LazyTensorStorage(rows), batch_size=128) for rows in (steps, 20 * steps)
)
if not args.no_source:  # Without a policy, a collector acts at random.
    for batch in Collector(source_env, frames_per_batch=steps, total_frames=20 * steps):
        source.extend(batch)

for episode, collected in enumerate(collector, 1):
    target.extend(collected)
    exploration.step(horizon)
    for _ in range(32):
        batch = target.sample()
        loss = loss_fn(batch) if args.no_source else loss_fn(target=batch, source=source.sample())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    loss_fn.sync_target_network()
    if episode % 25 == 0 or episode == args.episodes:
        with torch.no_grad():
            played = eval_env.rollout(200 * horizon, greedy, break_when_any_done=False)
        print(f"episode {episode}: return {played['next', 'reward'].sum() / 200:.2f}")
