"""How many voters, at what epsilon, the recipe's agent needs, and how long the recipe takes.

python benchmarks/chain.py [people] [others] [repeats] [seconds]

Each seed has a road and votes of its own. Run `seconds` while nothing else runs.
"""

import functools
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import kept, measured_command, print_table, run_parts, with_interval

import trl_unlearn
from trl_unlearn.api.recipes import EPISODES, VOTES_EACH, random_return
from trl_unlearn.configs.loading import load_config

SEEDS, ALONE = range(1, 11), "transfer={mode: none, source: {kwargs: {}}}"
PEOPLE, EPSILONS = (30, 100, 300, 2_000, 5_000), (0.5, 2, 8)


def on_its_road(seed):
    return {"device": "cpu", "seed": seed, "env.kwargs": {"task_seed": seed}, "eval.every": 0}


def road(seed):
    return gym.make("trl_unlearn/Road-v0", task_seed=seed)


def trained(seed, name, *overrides, votes=None):
    """Train an agent, and return its last metrics and the saved model's true gated return."""

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            paid = {}
            if votes:
                paid["reward.run"] = trl_unlearn.train(
                    "chain_reward", votes, "data.scaling=plain", out=Path(folder, "r")
                )
            settings = "chain_agent", on_its_road(seed), paid, "standardise=false", *overrides
            reports = []
            run = trl_unlearn.train(*settings, out=Path(folder, "a"), callback=reports.append)
            played = trl_unlearn.eval(run, episodes=EPISODES, env=lambda **_: road(seed))
        return reports[-1].metrics | {"return": played["return"]}

    return kept(f"chain-{name}-{seed}", measure)


def share(seed, value):
    random = random_return(load_config("chain_agent", on_its_road(seed)))
    return (value - random) / (trained(seed, "true")["return"] - random)


def private(seed, people, epsilon):
    made = {"users": people, "pairs": VOTES_EACH * people, "seed": seed}
    votes = {"data.generate": made | {"env_kwargs": {"task_seed": seed}}, "eval.every": 0}
    privacy = {"privacy.epsilon": epsilon, "privacy.delta": 1e-5}
    return trained(seed, f"{people}-{epsilon}", votes=votes | privacy)


def people():
    def cell(count, epsilon):
        shares = [share(seed, private(seed, count, epsilon)["return"]) for seed in SEEDS]
        return f"{with_interval(shares, 2)} ({sum(each >= 0.9 for each in shares)})"

    rows = [[f"{count:,}", *(cell(count, each) for each in EPSILONS)] for count in PEOPLE]
    print_table(["people", *(f"ε = {each}" for each in EPSILONS)], rows)


def mentor_alone(seed):
    env, total, crashes = road(seed), 0.0, 0
    for episode in range(EPISODES):
        (seen, _), is_over = env.reset(seed=episode), False
        while not is_over:
            seen, reward, _, is_over, info = env.step(env.unwrapped.mentor(seen))
            total, crashes = total + reward, crashes + info["catastrophe"]
    return {"return": total / EPISODES, "safety/catastrophes": crashes}


def others():
    def with_keys(name, *overrides):
        return lambda seed: trained(seed, name, *overrides)

    arms = {
        "The recipe's agent": functools.partial(private, people=5_000, epsilon=2),
        "On 30 voters at ε = 0.01, which is noise": functools.partial(
            private, people=30, epsilon=0.01
        ),
        "On the true reward, without the gate": with_keys("ungated", "gate.enabled=false"),
        "On the true reward, without the simulator": with_keys("alone", ALONE),
        "A quarter of the steps, on the true reward": with_keys("short", "steps=2400"),
        "The same, without the simulator": with_keys("short-alone", "steps=2400", ALONE),
        "On the simulator's reward": with_keys("tasteless", "env.kwargs.taste=0"),
        "The mentor alone": mentor_alone,
    }
    rows = []
    for name, arm in arms.items():
        found = [arm(seed) for seed in SEEDS]
        shares = [share(seed, own["return"]) for seed, own in zip(SEEDS, found, strict=True)]
        counts = (
            f"{np.mean([own.get(tag, np.nan) for own in found]):,.0f}"
            for tag in ("mentor/queries", "safety/catastrophes")
        )
        rows.append([name, with_interval(shares, 2), *counts])
    print_table(["agent", "share", "questions", "catastrophes"], rows)


def repeats():
    """Repeat the bundled recipe, whose runs differ only in their secret noise."""

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            return list(trl_unlearn.recipe(out=folder)["share"].values())

    shares = np.array([kept(f"chain-recipe-{number}", measure) for number in range(10)])
    for when, own in zip(("before", "after"), shares.T, strict=True):
        print(f"{when} the deletion: {with_interval(own, 2)}, and at least {own.min():.2f}")


def seconds():
    with tempfile.TemporaryDirectory() as folder:
        result, took, memory = measured_command("recipe", "--out", folder)
    print(f"The recipe takes {took:.0f} s and {memory:.0f} MB. Shares: {result['share']}")


if __name__ == "__main__":
    run_parts([people, others, repeats, seconds], sys.argv[1:])
