"""SAC with a misleading source, and the ways to combine its shards.

python benchmarks/sac_parts.py [transfer] [shards]

Every learner has 2 x 64 layers and batches of 64.
"""

import sys
import tempfile
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from common import digest, kept, print_table, run_parts, with_interval

import trl_unlearn
from trl_unlearn.agents.sac.policy import ActorModule

SMALL = {"device": "cpu", "network.hidden": [64, 64], "batch_size": 64}
SEEDS, TUNING_SEEDS = [0, 1, 2, 3, 4], [100, 101, 102]

TRANSFER: dict[str, Any] = {
    "steps": 2_000,
    "sac.warmup": 200,
    "eval": {"every": 250, "episodes": 5},
    "transfer": {"ratio": 4, "pretrain": 6_000, "source.id": "trl_unlearn/ShiftedTask-v0"},
}
SOURCES: dict[str, dict[str, Any]] = {
    "pays for spinning": {"reward": {"weights": [0, 0, 1]}},
    "has half the mass": {"physics": {"m": 0.5}},
}
MODES = {"target only": "none", "fine-tuning": "finetune", "pooling": "pool", "RWT": "rwt"}
RATES = (3e-4, 1e-3, 3e-3)

# Each task's steps over all shards, its shards, and its seeds.
SHARDED = {"Pendulum-v1": (48_000, 8, SEEDS), "InvertedDoublePendulum-v5": (48_000, 4, SEEDS[:3])}
EPISODES = 30


def curves(*layers):
    """Train, and return each seed's evaluations after step 0."""

    def measure():
        found = {}

        def note(report):
            if report.step and "eval/return" in report.metrics:
                found.setdefault(report.seed, {})[report.step] = report.metrics["eval/return"]

        with tempfile.TemporaryDirectory() as folder:
            trl_unlearn.train("sac", *layers, out=folder, callback=note)
        every = TRANSFER["eval"]["every"]
        return [[own[step] for step in own if step % every == 0] for own in found.values()]

    return np.array(kept(f"sac-curves-{digest(repr(layers))}", measure))


def transfer():
    """Each mode takes the best of the same step sizes, on other seeds than those reported."""
    rows = []
    for name, shift in SOURCES.items():
        for label, mode in MODES.items():
            source = {} if mode == "none" else {"task": "Pendulum-v1", **shift}
            keys = SMALL, TRANSFER, {"transfer": {"mode": mode, "source.kwargs": source}}
            tried = {lr: curves(*keys, {"lr": lr, "seeds": TUNING_SEEDS}).mean() for lr in RATES}
            lr = max(RATES, key=tried.__getitem__)
            returns = curves(*keys, {"lr": lr, "seeds": SEEDS})
            means = returns.mean(1), returns[:, 1], returns[:, -1]
            rows.append([name, label, f"{lr:g}", *(with_interval(each, 0) for each in means)])
    print_table(["the source", "learner", "lr", "mean return", "at 500 steps", "at 2,000"], rows)


def held_out_return(run, env_id):
    envs, module = gym.make_vec(env_id, EPISODES, "sync"), trl_unlearn.load(run).module
    seen, _ = envs.reset(seed=10**6)
    total, is_live = np.zeros(EPISODES), np.ones(EPISODES, bool)
    while is_live.any():
        seen, reward, terminated, truncated, _ = envs.step(module(torch.tensor(seen)).numpy())
        total += reward * is_live
        is_live &= ~(terminated | truncated)
    return total.mean()


def among_the_shards(module, features, actions):
    values = [module.value(features, each) for each in actions]
    return actions[torch.stack(values).argmax(0), torch.arange(actions.shape[1])]


WAYS = {
    "one shard": lambda _module, _features, actions: actions[0],
    "the mean action": lambda _module, _features, actions: actions.mean(0),
    "the critics' choice of a shard's action": among_the_shards,
    "the critics' choice of those or the mean": ActorModule.choose,
}


def sharded_returns(env_id):
    (steps, count, seeds), found = SHARDED[env_id], {}
    keys = SMALL | {"env.id": env_id, "steps": steps, "seeds": seeds, "eval.every": 0}
    with tempfile.TemporaryDirectory() as folder:
        sharded = {"method": "sharded", "unlearning.shards": count}
        parent = trl_unlearn.train("sac", keys, sharded, out=f"{folder}/sharded")
        for way, choose in WAYS.items():
            with mock.patch.object(ActorModule, "choose", choose):
                found[way] = [held_out_return(parent / f"seed_{s}", env_id) for s in seeds]
        parent = trl_unlearn.train("sac", keys, out=f"{folder}/whole")
        found["unsharded"] = [held_out_return(parent / f"seed_{s}", env_id) for s in seeds]
    return found


def shards():
    found = [
        kept(f"sac-shards-{each}", lambda each=each: sharded_returns(each)) for each in SHARDED
    ]
    rows = [[way, *(with_interval(own[way], 0) for own in found)] for way in found[0]]
    print_table(["the agent acts on", *SHARDED], rows)


if __name__ == "__main__":
    run_parts([transfer, shards], sys.argv[1:])
