"""Our DQN beside Stable-Baselines3's, with the Zoo's settings, scored on held-out episodes.

python benchmarks/returns.py
"""

import functools
import tempfile

import numpy as np
import peer
from common import kept, print_table, with_interval

import trl_unlearn
from trl_unlearn.core.state import load_state, save_state
from trl_unlearn.store.run_folder import RunFolder

SEEDS = {"CartPole-v1": range(10), "Acrobot-v1": range(5)}
KEYS = {
    "steps": "steps",
    "learning_rate": "lr",
    "batch_size": "batch_size",
    "buffer_size": "dqn.buffer_size",
    "learning_starts": "dqn.warmup",
    "target_update_interval": "dqn.target_every",
    "train_freq": "dqn.train_every",
    "gradient_steps": "dqn.updates",
    "exploration_fraction": "exploration.fraction",
    "exploration_final_eps": "exploration.end",
}


def our_returns(env_id, seed):
    """Train, and return the held-out returns of the best evaluated weights and of the last."""
    zoo = {KEYS[key]: value for key, value in peer.ZOO[env_id].items()}
    scoring = {
        "eval.every": zoo["steps"] // peer.EVALUATIONS,
        "eval.episodes": peer.SELECTION_EPISODES,
    }
    own = {"env.id": env_id, "seed": seed, "device": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        run = trl_unlearn.train("dqn_cartpole", zoo, scoring, own, out=folder)
        best = peer.mean_return(trl_unlearn.load(run).act, env_id, peer.HELD_OUT_SEEDS)
        save_last_weights_as_model(RunFolder(run))
        last = peer.mean_return(trl_unlearn.load(run).act, env_id, peer.HELD_OUT_SEEDS)
    return {"best": best, "last": last}


def save_last_weights_as_model(run):
    last = load_state(run.checkpoint)["job"]["learner"]["weights"]
    save_state(run.model, load_state(run.model) | {"weights": last})


def main():
    sides = {"trl_unlearn": ("ours", our_returns), "Stable-Baselines3": ("sb3", peer.returns)}
    rows = []
    for env_id, seeds in SEEDS.items():
        for label, (name, measure) in sides.items():
            runs = [
                kept(f"{name}-{env_id}-{seed}", functools.partial(measure, env_id, seed))
                for seed in seeds
            ]
            best, last = (np.array([run[key] for run in runs]) for key in ("best", "last"))
            each = ", ".join(f"{value:.0f}" for value in best)
            rows.append([env_id, label, with_interval(best, 1), with_interval(last, 1), each])
    print_table(["task", "library", "best weights", "last weights", "best, by seed"], rows)


if __name__ == "__main__":
    main()
