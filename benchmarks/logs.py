"""Makes the logs that the offline benchmarks learn from and estimate on.

Each episode is one person's. Experts are simple controllers, and Hopper's is a half-trained `sac`.
"""

import functools
import math

import gymnasium as gym
import numpy as np
import pyarrow
import torch
from common import RESULTS, kept
from pyarrow import parquet

import trl_unlearn

QUALITIES = ("random", "noisy expert", "mixed")
# The share of a noisy expert's actions that are random, and the least rows and people in a log.
NOISE, ROWS, PEOPLE = 0.3, 100_000, 300
HOPPER_STEPS, SCORED_SEEDS = 50_000, range(10**6, 10**6 + 20)


def balance(env, seen):
    place, speed, angle, spin = seen
    return int(0.05 * place + 0.15 * speed + 1.5 * angle + 0.5 * spin > 0)


def rock(env, seen):
    place, speed = seen
    is_far_enough = place < -0.88 and speed > -0.02
    return 2 if speed > 0 or is_far_enough or (speed == 0 and place < -0.49) else 0


def land(env, seen):
    from gymnasium.envs.box2d.lunar_lander import heuristic  # It needs Box2D.

    return heuristic(env, seen)


def swing_up(env, seen):
    angle, spin = math.atan2(seen[1], seen[0]), seen[2]
    lacking = 15 * (1 - seen[0]) - spin**2 / 2  # The energy that it needs to stand upright.
    torque = -10 * angle - 2 * spin if seen[0] > 0.9 else lacking * spin
    return np.array([min(max(torque, -2), 2)], np.float32)


@functools.cache
def hopper():
    if not (run := RESULTS / "hopper-medium").exists():
        trl_unlearn.train("sac", "env.id=Hopper-v5", {"steps": HOPPER_STEPS}, out=run)
    return trl_unlearn.load(trl_unlearn.resume(run))


EXPERTS = {
    "CartPole-v1": balance,
    "MountainCar-v0": rock,
    "LunarLander-v3": land,
    "Pendulum-v1": swing_up,
    "Hopper-v5": lambda _env, seen: hopper().act(seen),
}
LOGS = [(task, quality) for task in list(EXPERTS)[:4] for quality in QUALITIES]
LOGS.append(("Hopper-v5", "medium"))


def play(env, task, noise, rng):
    """Yield the steps of an episode in which each action is random with the chance `noise`.

    Hopper's actions get Gaussian noise instead, since one random step would trip it.
    """
    seen, _ = env.reset(seed=int(rng.integers(2**31)))
    env.action_space.seed(int(rng.integers(2**31)))
    while True:
        if task == "Hopper-v5" and noise < 1:
            action = (EXPERTS[task](env, seen) + rng.normal(0, noise / 2, 3)).clip(-1, 1)
        else:
            action = env.action_space.sample() if rng.random() < noise else EXPERTS[task](env, seen)
        reached, reward, terminated, truncated, _ = env.step(action)
        yield seen, action, reward, reached, terminated, truncated
        if terminated or truncated:
            return
        seen = reached


def write(path, episodes):
    """Save episodes of steps as a table of whole transitions."""
    steps = [(user, *step) for user, episode in enumerate(episodes) for step in episode]
    names = "user_id", "obs", "action", "reward", "next_obs", "terminated", "truncated"
    columns = {}
    for name, values in zip(names, map(np.array, zip(*steps, strict=True)), strict=True):
        entries = (
            {f"{name}_{at}": own for at, own in enumerate(values.T)} if values.ndim > 1 else {}
        )
        columns |= entries or {name: values}
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.table(columns), partial := path.with_suffix(".partial"))
    partial.rename(path)


def log_of(task, quality, seed):
    """Return a log's path. In a mixed one, half of the people play at random."""
    if not (
        path := RESULTS / "logs" / f"{task}-{quality.replace(' ', '-')}-{seed}.parquet"
    ).exists():
        env, rng, episodes, rows = gym.make(task), np.random.default_rng(seed), [], 0
        while rows < ROWS or len(episodes) < PEOPLE:
            is_random = quality == "random" or (quality == "mixed" and len(episodes) % 2)
            episodes.append(list(play(env, task, 1 if is_random else NOISE, rng)))
            rows += len(episodes[-1])
        write(path, episodes)
    return path


def returns_of(act, task, seeds=SCORED_SEEDS):
    """Return each episode's return under `act`, which takes a batch of observations."""
    envs = [gym.make(task) for _ in seeds]
    seen = {
        at: env.reset(seed=seed)[0] for at, (env, seed) in enumerate(zip(envs, seeds, strict=True))
    }
    totals = np.zeros(len(envs))
    while seen:
        for at, action in zip(list(seen), act(np.array([*seen.values()], np.float32)), strict=True):
            seen[at], reward, terminated, truncated, _ = envs[at].step(action)
            totals[at] += reward
            if terminated or truncated:
                del seen[at]
    return totals


def score(task, mean_return):
    """Return 0 for the return of random play, and 1 for the expert's."""

    def measure():
        env, rng = gym.make(task), np.random.default_rng(0)
        random = [sum(step[2] for step in play(env, task, 1, rng)) for _ in range(50)]
        expert = returns_of(lambda rows: [EXPERTS[task](env, each) for each in rows], task)
        return [np.mean(random), expert.mean()]

    random, expert = kept(f"ends-{task}", measure)
    return (mean_return - random) / (expert - random)


def acting(module):
    """Return a torch module as a function of NumPy rows."""
    return lambda rows: module(torch.from_numpy(rows)).detach().numpy()
