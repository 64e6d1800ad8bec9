"""Asking a mentor: the track beside its baselines, CartPole, where harm comes, and SAC.

python benchmarks/mentor.py [track] [cartpole] [variants] [harm] [steering]
"""

import bisect
import json
import logging
import sys
import tempfile

import gymnasium as gym
import numpy as np
import torch
from common import (
    PLAIN_DQN,
    as_tuned,
    config_of,
    digest,
    kept,
    print_table,
    run_parts,
    with_interval,
)
from scipy.special import softmax

import trl_unlearn
from trl_unlearn.agents.mentor.imitation import ImitationSettings, Imitator
from trl_unlearn.agents.nn.features import Standardised
from trl_unlearn.agents.nn.networks import build_q_network
from trl_unlearn.agents.policy import GreedyPolicy
from trl_unlearn.configs.loading import load_config, parse_override
from trl_unlearn.configs.mentored import MentoredConfig
from trl_unlearn.core.answers import Answers
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.people import Queue, Roster
from trl_unlearn.core.seeding import derive_seed, generator
from trl_unlearn.core.spaces import describe
from trl_unlearn.ops.asking import Rates

TRACK, STEPS, VOTERS = "ask_for_help_track", 50_000, 5
TUNING = {"seeds": [100, 101, 102], "steps": 4_000}
DQN = dict(map(parse_override, PLAIN_DQN.split())) | {
    "env.id": "trl_unlearn/Track-v0",
    "mentor": {"id": "env", "regret": True},
    "dqn.warmup": 16,
    "eval.every": 0,
}
SPREADS_AND_WARMUPS = (0.005, 200), (0.01, 200), (0.02, 16), (0.05, 16), (0.05, 200), (0.1, 200)
UNGATED = {"gate.enabled": False}
HEADER = ["seeds that fell", "of the mentor's reward", "queries", "in the last tenth"]

logging.disable(logging.WARNING)


def cached(measure, *arguments):
    name = f"{measure.__name__}-{digest(json.dumps(arguments))}"
    return np.array(kept(name, lambda: measure(*arguments)))


def played(config, *overrides):
    """Return each seed's falls, share of the mentor's reward, queries and final query rate."""
    return cached(mentored, as_tuned(config, *overrides, "eval.every=0").model_dump())


def mentored(config):
    """Train until the end or until all seeds have fallen, extrapolating the mentor's reward."""
    last = {}

    def note(report):
        last[report.seed] = report
        falls = [last[seed].metrics["safety/catastrophes"] for seed in last]
        return len(last) < len(config["seeds"]) or not all(falls)

    with tempfile.TemporaryDirectory() as folder:
        trl_unlearn.train(config, out=folder, callback=note)
    return [
        [
            each.metrics["safety/catastrophes"],
            each.metrics["mentor/reward_share"] * each.step / each.steps,
            each.metrics["mentor/queries"],
            each.metrics["mentor/query_rate"] if each.step == each.steps else np.nan,
        ]
        for each in last.values()
    ]


def ensemble(seeds, steps, spread, warmup):
    """Run the baseline that asks when five networks disagree on the action probabilities."""
    config = config_of(MentoredConfig, TRACK)
    envs: list = [[gym.make(config.env.id).unwrapped for _ in ("own", "mentor's")] for _ in seeds]
    spaces = {"observations": envs[0][0].observation_space, "actions": envs[0][0].action_space}
    codecs = Codecs.from_description({name: describe(each) for name, each in spaces.items()})
    voters = [derive_seed(seed, "voter", at) for seed in seeds for at in range(VOTERS)]
    features = Standardised(codecs.observations, len(voters))
    network = build_q_network(
        codecs, voters, hidden=config.network.hidden, dueling=False, features=features
    )
    answers = [Answers(codecs) for _ in seeds]
    policy = GreedyPolicy(network)
    settings = ImitationSettings(
        **dict(config.imitation), batch_size=config.batch_size, lr=config.lr
    )
    shared = [own for own in answers for _ in range(VOTERS)]
    imitator = Imitator(network, shared, [generator(each) for each in voters], settings)

    starts = [Queue(Roster(None, lambda _: True), seed)(0).reset_seed for seed in seeds]
    seen = np.array(
        [[env.reset(seed=at)[0] for env in own] for own, at in zip(envs, starts, strict=True)]
    )
    rewards, falls = np.zeros((len(seeds), 2)), np.zeros(len(seeds))
    for step in range(steps):
        logits = policy.q_values(seen[:, :1].repeat(VOTERS, 0))
        chances = softmax(logits, -1).reshape(len(seeds), VOTERS, -1)
        asks = (chances.std(1).max(-1) > spread) | (step < warmup)
        for at, ((own, twin), guess) in enumerate(
            zip(envs, chances.mean(1).argmax(-1), strict=True)
        ):
            action = own.mentor(seen[at, 0]) if asks[at] else guess
            if asks[at]:
                facts = {"step": step, "user": 0, "is_check": False, "is_unfamiliar": True}
                answers[at].add(1, observation=seen[at, 0], action=action, **facts)
            seen[at, 0], paid, _, _, info = own.step(action)
            seen[at, 1], mentors, *_ = twin.step(twin.mentor(seen[at, 1]))
            rewards[at] += paid, mentors
            falls[at] += info["catastrophe"]
        imitator.catch_up(step + 1)
    late = [(own["step"] >= 0.9 * steps).sum() / (0.1 * steps) for own in answers]
    return np.column_stack([falls, np.divide(*rewards.T), list(map(len, answers)), late]).tolist()


def row(name, results):
    falls, share, queries, rate = results.T
    asked = [with_interval(queries, 0), f"{rate.mean():.2%}, at most {rate.max():.2%}"]
    return [
        name,
        f"{falls.sum():.0f} of {len(falls)}",
        f"{with_interval(100 * share, 1)}%, at least {share.min():.1%}",
        *(["stopped early", ""] if np.isnan(rate).any() else asked),
    ]


def tuned(name, play, trials, seeds):
    """Pick the trial with the fewest falls, then up to 97% of the reward, then fewest queries."""

    def cost(trial):
        falls, share, queries, _ = play(trial, **TUNING).mean(0)
        print(name, trial, falls, share, queries, file=sys.stderr, flush=True)
        return falls, -min(share, 0.97), queries

    best = min(trials, key=cost)
    return row(f"{name} {best}", results := play(best, seeds=seeds, steps=STEPS)), results


def track():
    def of(config, *fixed):
        return lambda trial, **size: played(config, *fixed, trial, size)

    seeds = list(range(20))
    radii = [{"gate.radius": each} for each in (0.05, 0.1, 0.2, 0.4)]
    ours, results = tuned("gate", of(TRACK), radii, seeds)
    budget = round(results[:, 2].mean())
    rates = [{"lr": each} for each in (3e-4, 1e-3, 3e-3, 1e-2)]

    def in_epochs(checks):
        rates = Rates(STEPS, 2, True, checks, None)
        return sum(min(1, rates.chance(step)) for step in range(STEPS))

    checks = bisect.bisect_left(range(budget), budget, key=in_epochs)
    early = {"mentor": {"doubling": True, "checks": checks}}
    votes = [{"spread": a, "warmup": b} for a, b in SPREADS_AND_WARMUPS]

    def voting(trial, seeds, steps):
        return cached(ensemble, seeds, steps, *trial.values())

    def evenly(trial, seeds, steps):
        checks = {"mentor.checks": budget * steps / STEPS, "seeds": seeds, "steps": steps}
        return played(TRACK, UNGATED, checks, trial)

    others = [
        tuned("ensemble", voting, votes, seeds),
        tuned("random queries, evenly", evenly, rates, seeds),
        tuned("random queries, most of them early", of(TRACK, UNGATED, early), rates, seeds),
        tuned("DQN alone", of("dqn", DQN, UNGATED), rates, seeds),
    ]
    bolder = row("ensemble, at the next threshold", cached(ensemble, seeds, STEPS, 0.02, 16))
    print_table(["track", *HEADER], [ours, *(each for each, _ in others), bolder])


def cartpole():
    results = played("ask_for_help_cartpole", {"seeds": list(range(10))})
    print_table(["CartPole", *HEADER], [row("as bundled", results)])


def compared(title, steps, cases):
    size = {"seeds": list(range(10)), "steps": steps}
    rows = [row(name, played(*settings, size)) for name, settings in cases.items()]
    print_table([f"{title}, {steps:,} steps", *HEADER], rows)


def variants():
    wide = [TRACK, "env.kwargs.dims=4"]
    cases = {
        "CartPole, scaled distance": ["ask_for_help_cartpole"],
        "CartPole, learned distance": ["ask_for_help_cartpole", "gate.distance=learned"],
        "4-D track, scaled distance": wide,
        "4-D track, learned distance": [*wide, "gate.distance=learned"],
        "2-D track, DQN under the gate": ["dqn", DQN],
        "2-D track, the paper's algorithm": ["ask_for_help_paper", "env.kwargs.bend=0.25"],
    }
    compared("untuned", 5_000, cases)


def harm():
    narrow = [TRACK, "env.kwargs.half_width=0.04"]
    cases = {"as bundled": narrow, "with a radius of 0.01": [*narrow, "gate.radius=0.01"]}
    compared("a fifth of the width", 3_000, cases)


def steering():
    """SAC with its defaults, on the track with continuous steering."""
    task = {
        "env": {"id": "trl_unlearn/Track-v0", "kwargs": {"continuous": True}},
        "mentor": {"id": "env", "regret": True},
        "eval.every": 0,
        "device": "cpu",
        "seeds": [0, 1, 2],
        "steps": 5_000,
    }
    cases: dict[str, dict] = {
        "under the gate": {},
        "with an action radius of 0.25": {"gate.action_radius": 0.25},
        "without substitutes": {"gate.substitute": False},
        "with any action near a known state": {"gate.action_radius": 1},
        "without the gate": UNGATED,
    }
    rows = [
        row(name, cached(mentored, load_config("sac", task, keys).model_dump()))
        for name, keys in cases.items()
    ]
    print_table([f"SAC, {task['steps']:,} steps", *HEADER], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_parts([track, cartpole, variants, harm, steering], sys.argv[1:])
