"""Off-policy estimates beside the true returns, for policies of mixed quality.

python benchmarks/estimates.py DATA [TASK...]

DATA has icu_sepsis/dynamics.npz, where true returns are exact. Elsewhere they are means of 100
episodes. No policy has learned from the logs on which it is estimated.
LunarLander-v3 runs only if it is named.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import logs
import numpy as np
from common import RESULTS, kept, print_table
from scipy import stats
from sepsis import ENDED, Sepsis

import trl_unlearn
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import ActionLogits
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.logs import read_log
from trl_unlearn.estimation.estimator import ReturnEstimator

SEPSIS, PATIENTS = "ICU-Sepsis", 50_000
TASKS = [SEPSIS, "CartPole-v1", "MountainCar-v0", "Pendulum-v1"]
# The estimator's constants were chosen on the logs of seeds 100, 0 and 1.
SEEDS, TRUE_SEEDS = [2, 3], range(2 * 10**6, 2 * 10**6 + 100)
# What each agent learns from: the chance of a random action, people, updates and the algorithm.
AGENTS = [
    (1.0, 20, 100, "bc"),
    (1.0, 10, 200, "iql"),
    (1.0, 60, 800, "iql"),
    (0.95, 20, 100, "bc"),
    (0.9, 10, 200, "bc"),
    (0.9, 30, 100, "iql"),
    (0.85, 10, 400, "bc"),
    (0.8, 5, 400, "bc"),
    (0.7, 5, 400, "iql"),
    (0.6, 3, 400, "iql"),
    (0.3, 1, 400, "bc"),
    (0.3, 30, 800, "bc"),
]


class Acting:
    """A loaded agent's module as a policy."""

    def __init__(self, run):
        self._module = trl_unlearn.load(run).module

    def act(self, observations, step=0):
        return logs.acting(self._module)(observations[0])[None]


class Table(ActionLogits):
    """A policy that has each state's chances."""

    def __init__(self, chances):
        self.chances = chances

    def q_values(self, observations, step=0):
        with np.errstate(divide="ignore"):
            return np.log(self.chances[observations[..., 0].astype(int)])

    def critic_values(self, observations):
        raise NotImplementedError


def small_agent(task, number):
    if not (run := RESULTS / "agents" / f"{task}-{number}").exists():
        noise, people, steps, algorithm = AGENTS[number]
        env, rng, path = (
            gym.make(task),
            np.random.default_rng(10**4 + number),
            Path(f"{run}.parquet"),
        )
        logs.write(path, [list(logs.play(env, task, noise, rng)) for _ in range(people)])
        keys = {"steps": steps, "algorithm": algorithm, "env.id": task, "eval.every": 0}
        whole = {"shards": 1, "slices": 1, "snapshot_every": steps}
        trl_unlearn.train("exact_logged", keys, {"unlearning": whole}, data=path, out=run)
    return Acting(run)


def agents_of(task):
    """Yield each policy, whether it samples, and its true return."""
    for number in range(len(AGENTS)):
        policy = small_agent(task, number)
        play = functools.partial(logs.returns_of, lambda rows, p=policy: p.act(rows[None])[0], task)
        yield policy, False, kept(f"true-{task}-{number}", lambda p=play: p(TRUE_SEEDS).mean())


def sepsis_policies(task):
    """Yield the same for mixes of the best or worst usual action with the clinicians' habits."""
    is_usual = task.clinicians >= np.minimum(0.03, task.clinicians.max(1, keepdims=True))
    ends = []
    for sign in (1, -1):
        value = np.zeros(len(task.start))
        for _ in range(200):
            q_values = np.where(is_usual, sign * (task.rewards + task.moves @ value), -np.inf)
            value[:ENDED] = sign * q_values.max(1)[:ENDED]
        ends.append(np.eye(25)[q_values.argmax(1)])
    commonest, rng = np.eye(25)[task.clinicians.argmax(1)], np.random.default_rng(0)
    tables = [(commonest, False), (task.clinicians + 1e-12, True)]
    for end in ends:
        tables += [
            (np.where(rng.random((len(end), 1)) < p, end, commonest), False) for p in (0.3, 0.6, 1)
        ]
        tables += [(p * end + (1 - p) * task.clinicians + 1e-12, True) for p in (0.1, 0.5)]
    for chances, samples in tables:
        yield Table(chances), samples, task.value(chances)


def estimates(task, seed, data):
    spaces: tuple[gym.Space[Any], gym.Space[Any]]
    if task == SEPSIS:
        sepsis = Sepsis(data)
        spaces = gym.spaces.Discrete(len(sepsis.start)), gym.spaces.Discrete(25)
        path, policies = sepsis.clinicians_log(seed, PATIENTS), sepsis_policies(sepsis)
    else:
        spaces = (env := gym.make(task)).observation_space, env.action_space
        path, policies = logs.log_of(task, "mixed", seed), agents_of(task)
    codecs = Codecs.from_spaces(*spaces)
    log = read_log(TableSource.of(path), user_column="user_id", user_filter=bool, codecs=codecs)
    estimator = ReturnEstimator(log, codecs)
    return [
        estimator.estimate(policy, samples) | {"true": true} for policy, samples, true in policies
    ]


def row_of(task, by_seed):
    def rank_correlation(found):
        given = [(each["estimate"], each["true"]) for each in found if each["estimate"] is not None]
        return f"{stats.spearmanr(*zip(*given, strict=True))[0]:.2f}" if len(given) > 2 else "-"

    cases = [each for found in by_seed for each in found]
    numbers = [each for each in cases if each["estimate"] is not None]
    ranges = [each for each in cases if each["low"] is not None]
    span = np.ptp([each["true"] for each in cases])
    return [
        task,
        f"{len(numbers)} of {len(cases)}",
        ", ".join(map(rank_correlation, by_seed)),
        f"{np.mean([abs(each['estimate'] - each['true']) for each in numbers]) / span:.0%}",
        f"{sum(each['low'] <= each['true'] <= each['high'] for each in ranges)} of {len(ranges)}",
        f"{np.median([each['high'] - each['low'] for each in ranges]) / span:.0%}"
        if ranges
        else "-",
    ]


def main(data, *tasks):
    rows = []
    for task in tasks or TASKS:
        measure = functools.partial(estimates, task, data=Path(data))
        found = [kept(f"estimates-{task}-{s}", functools.partial(measure, s)) for s in SEEDS]
        rows.append(row_of(task, found))
    header = ["task", "estimates given", "rank correlation", "mean error", "covered", "width"]
    print_table(header, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
