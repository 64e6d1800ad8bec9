"""`dqn`, unchanged, beside Stable-Baselines3's defaults and the Zoo's settings for each task.

python benchmarks/returns.py [SIDE...]

`dqn` was tuned on seeds from 100, and never on Acrobot or FrozenLake. With sides named, it only
measures those.
"""

import functools
import sys
import tempfile

import gymnasium as gym
import numpy as np
import peer
from common import kept, print_table, with_interval
from scipy import stats

import trl_unlearn
from trl_unlearn.core.state import load_state, save_state
from trl_unlearn.store.run_folder import RunFolder

SEEDS = [0, 1, 2, 3, 4]


def score(run, env_id):
    agent = trl_unlearn.load(run)

    def act(observation, info):
        return agent.act(observation, action_mask=info.get("action_mask"))

    return peer.mean_return(act, env_id, peer.HELD_OUT_SEEDS)


def our_returns(env_id, *layers):
    """Train, and return each seed's held-out return with its best evaluated weights and last."""
    keys = {"env.id": env_id, "steps": peer.STEPS[env_id], "seeds": SEEDS, "device": "cpu"}
    results = []
    with tempfile.TemporaryDirectory() as folder:
        parent = trl_unlearn.train(*layers, keys, out=folder)
        for run in (RunFolder(parent / f"seed_{seed}") for seed in SEEDS):
            best = score(run.path, env_id)
            last = load_state(run.checkpoint)["job"]["learner"]["weights"]
            save_state(run.model, load_state(run.model) | {"weights": last})
            results.append({"best": best, "last": score(run.path, env_id)})
    return results


def optimal_return(env_id):
    """Return the held-out return of value iteration on a task that lists its outcomes."""
    outcomes = gym.make(env_id).unwrapped.P  # type: ignore[attr-defined]
    values = np.zeros(len(outcomes))

    def backup(listed):
        return sum(p * (r + 0.99 * values[to] * (not ends)) for p, to, r, ends in listed)

    for _ in range(500):
        q_values = np.array([[*map(backup, by_action.values())] for by_action in outcomes.values()])
        values = q_values.max(1)
    return peer.mean_return(lambda s, _: int(q_values[s].argmax()), env_id, peer.HELD_OUT_SEEDS)


def default(env_id):
    return kept(f"dqn-{env_id}", lambda: our_returns(env_id, "dqn"))


def defaults_of_sb3(env_id):
    measure = functools.partial(peer.returns, env_id)
    return [kept(f"sb3-defaults-{env_id}-{s}", functools.partial(measure, s)) for s in SEEDS]


def zoo(env_id):
    """Run the Zoo's settings in our trainer. Where it has none, the optimal policy stands in."""
    if env_id not in peer.ZOO:
        return [dict.fromkeys(("best", "last"), optimal_return(env_id))] * len(SEEDS)
    settings = peer.as_config(peer.ZOO[env_id])
    return kept(f"zoo-{env_id}", lambda: our_returns(env_id, "dqn_cartpole", settings))


def normalised(returns, env_id):
    """Return scores that are 0 for random play, and 1 at Gymnasium's threshold for the task."""
    rng, actions = np.random.default_rng(0), gym.make(env_id).action_space.n  # type: ignore[attr-defined]
    random = peer.mean_return(lambda *_: int(rng.integers(actions)), env_id, peer.HELD_OUT_SEEDS)
    return (returns - random) / (gym.spec(env_id).reward_threshold - random)


def interquartile_means(scores, rng):
    """Return that of `[tasks, seeds]`, and then those of bootstrap samples of each task's seeds."""
    draws = rng.integers(len(SEEDS), size=(5000, *scores.shape))
    samples = np.concatenate([scores[None], np.take_along_axis(scores[None], draws, 2)])
    return stats.trim_mean(samples.reshape(len(samples), -1), 0.25, axis=1)


def with_range(values):
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return f"{values[0]:.2f} ({low:.2f} to {high:.2f})"


SIDES = {"dqn": default, "sb3": defaults_of_sb3, "zoo": zoo}


def main(named):
    found = {side: [SIDES[side](env_id) for env_id in peer.STEPS] for side in named or SIDES}
    for weights in () if named else ("best", "last"):
        returns = {
            side: np.array([[run[weights] for run in task] for task in tasks])
            for side, tasks in found.items()
        }
        rows, scores = [], []
        for at, env_id in enumerate(peer.STEPS):
            own = np.array([each[at] for each in returns.values()])
            digits = 2 if abs(own).max() <= 1 else 1
            rows.append([env_id, *(with_interval(each, digits) for each in own)])
            scores.append(normalised(own, env_id))
        rng, by_side = np.random.default_rng(0), zip(SIDES, np.stack(scores, 1), strict=True)
        means = {side: interquartile_means(own, rng) for side, own in by_side}
        rows.append(["interquartile mean score", *map(with_range, means.values())])
        print_table([f"{weights} weights", *SIDES], rows)
        print(f"dqn over zoo: {with_range(means['dqn'] / means['zoo'])}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
