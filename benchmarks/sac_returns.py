"""`sac`, unchanged, beside Stable-Baselines3's SAC with the same layers, batch and step size.

python benchmarks/sac_returns.py [SIDE...]

Each side is evaluated ten times on five episodes, and its best and its last weights are then scored
on thirty others. With sides named, it only measures those.
"""

import copy
import functools
import sys
import tempfile
from typing import Any

import numpy as np
import peer
from common import kept, print_table, with_interval

import trl_unlearn
from trl_unlearn.core.state import load_state, save_state
from trl_unlearn.store.run_folder import RunFolder

# Each task's steps and seeds.
TASKS = {
    "Pendulum-v1": (10_000, range(5)),
    "InvertedDoublePendulum-v5": (20_000, range(5)),
    "Hopper-v5": (100_000, range(3)),
}
EVALUATIONS, SELECTION_EPISODES, HELD_OUT_SEEDS = 10, 5, peer.HELD_OUT_SEEDS[:30]
# What `sac` has. The step size is also the RL Baselines3 Zoo's for Pendulum.
SETTINGS: dict[str, Any] = {
    "learning_rate": 1e-3,
    "batch_size": 128,
    "learning_starts": 1_000,
}


def our_returns(env_id):
    steps, seeds = TASKS[env_id]
    keys = {"env.id": env_id, "steps": steps, "seeds": list(seeds), "device": "cpu"}
    keys |= {"eval.every": steps // EVALUATIONS, "eval.episodes": SELECTION_EPISODES}

    def score(run):
        agent = trl_unlearn.load(run.path)
        return peer.mean_return(lambda seen, _: agent.act(seen), env_id, HELD_OUT_SEEDS)

    results = []
    with tempfile.TemporaryDirectory() as folder:
        parent = trl_unlearn.train("sac", keys, out=folder)
        for run in (RunFolder(parent / f"seed_{seed}") for seed in seeds):
            best, last = score(run), load_state(run.checkpoint)["job"]["learner"]["weights"]
            save_state(run.model, load_state(run.model) | {"weights": last})
            results.append({"best": best, "last": score(run)})
    return results


def returns_of_sb3(env_id, seed):
    from stable_baselines3 import SAC  # type: ignore[import-not-found, unused-ignore]

    network = peer.hurried() | {"net_arch": [128, 128]}
    model = SAC("MlpPolicy", env_id, seed=seed, device="cpu", policy_kwargs=network, **SETTINGS)
    chosen_on = np.random.default_rng(seed).integers(10**6, size=SELECTION_EPISODES).tolist()

    def score(seeds):
        return peer.mean_return(lambda s, _: model.predict(s, deterministic=True)[0], env_id, seeds)

    evaluated = []
    for _ in range(EVALUATIONS):
        model.learn(TASKS[env_id][0] // EVALUATIONS, reset_num_timesteps=False)
        evaluated.append((score(chosen_on), copy.deepcopy(model.actor.state_dict())))
    last = score(HELD_OUT_SEEDS)
    model.actor.load_state_dict(max(reversed(evaluated), key=lambda each: each[0])[1])
    return {"best": score(HELD_OUT_SEEDS), "last": last}


def ours(env_id):
    return kept(f"sac-{env_id}", lambda: our_returns(env_id))


def sb3(env_id):
    measure = functools.partial(returns_of_sb3, env_id)
    return [kept(f"sb3-sac-{env_id}-{s}", functools.partial(measure, s)) for s in TASKS[env_id][1]]


SIDES = {"sac": ours, "sb3": sb3}


def main(named):
    rows = []
    for env_id in TASKS:
        for side in named or SIDES:
            runs = SIDES[side](env_id)
            best, last = ([run[weights] for run in runs] for weights in ("best", "last"))
            by_seed = ", ".join(f"{each:.0f}" for each in best)
            rows.append([env_id, side, with_interval(best, 0), with_interval(last, 0), by_seed])
    print_table(["task", "side", "best weights", "last weights", "best, by seed"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
