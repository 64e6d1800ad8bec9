"""Synthetic data: toy tables, and Bradley-Terry preferences under a known reward."""

import itertools

import numpy as np
from scipy.special import expit

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.preferences import Exchange, Preferences
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.table import Table, plain_table

TRUE_NORM = 2.0

# The held-out pairs are on tasks of their own.
TASKS = {
    "train": [
        "boil an egg",
        "fix a puncture",
        "plant a rose",
        "tune a guitar",
        "wash a jumper",
        "back up a laptop",
    ],
    "test": ["paint a fence", "sharpen a knife"],
}
# Each part of a reply, with what it adds to the true reward.
GREETINGS = {"Happy to help.": 1.0, "Right.": 0.0, "What a silly question.": -1.5}
MIDDLES = {
    "To {}, gather your tools first, then go one step at a time.": 1.5,
    "There are several ways to {}.": 0.0,
    "I have no idea how to {}, and I do not much care either way.": -1.5,
}
ENDINGS = {"Ask again if you get stuck.": 0.5, "That is all.": 0.0, "Do not bother me again.": -1.0}


def points(shape: str, seed: int, split: str, rows: int) -> Table:
    """Sample 2-D points: two-class `blobs` or `moons`, or a `wave` for regression."""
    rng, target = generator(seed, shape, split), np.arange(rows) % 2.0
    if shape == "moons":
        angle, side = rng.uniform(0, np.pi, rows), 1 - 2 * target
        centres, spread = (target + side * np.cos(angle), target / 2 + side * np.sin(angle)), 0.2
    else:
        centres, spread = (2 * target - 1, target - 0.5), 0.8
    x, y = np.array(centres) + spread * rng.standard_normal((2, rows))
    if shape == "wave":
        target = np.sin(2 * x) + y / 2 + 0.2 * rng.standard_normal(rows)
    return plain_table({"x": x, "y": y}, target)


def true_weights(seed: int, features: int, nonzero: int) -> Array:
    rng, weights = generator(seed, "true reward"), np.zeros(features, np.float32)
    signs = rng.choice([-1, 1], nonzero)
    weights[rng.choice(features, nonzero, replace=False)] = signs * TRUE_NORM / np.sqrt(nonzero)
    return weights


def feature_preferences(
    seed: int, split: str, pairs: int, users: int, weights: Array
) -> Preferences:
    """Sample votes on a linear reward, between responses that differ by ±1 in every feature."""
    rng = generator(seed, split)
    items = np.empty((2 * pairs, len(weights)), np.float32)
    bits = rng.integers(2, size=(pairs, len(weights)), dtype=np.int8)
    np.subtract(bits, np.float32(0.5), out=items[:pairs])
    np.negative(items[:pairs], out=items[pairs:])
    return vote(rng, items, items @ weights, np.arange(pairs), np.arange(pairs, 2 * pairs), users)


def text_preferences(seed: int, split: str, pairs: int, users: int) -> Preferences:
    rng, worth = generator(seed, split), GREETINGS | MIDDLES | ENDINGS
    replies = list(itertools.product(GREETINGS, MIDDLES, ENDINGS))
    items = [
        Exchange(f"How do I {task}? ", " ".join(parts).format(task))
        for task in TASKS[split]
        for parts in replies
    ]
    rewards = np.tile([sum(map(worth.__getitem__, parts)) for parts in replies], len(TASKS[split]))
    task = len(replies) * rng.integers(len(TASKS[split]), size=pairs)
    first = rng.integers(len(replies), size=pairs)
    second = (first + rng.integers(1, len(replies), size=pairs)) % len(replies)
    return vote(rng, items, rewards, task + first, task + second, users)


def vote(
    rng: np.random.Generator,
    items: list[Exchange] | Array,
    rewards: Array,
    first: Array,
    second: Array,
    users: int,
) -> Preferences:
    """Sample a Bradley-Terry vote on each pair, and deal the votes to `users` in turn."""
    wins = rng.random(len(first)) < expit(rewards[first] - rewards[second])
    voters = [str(row % users) for row in range(len(first))]
    return Preferences(items, np.where(wins, first, second), np.where(wins, second, first), voters)
