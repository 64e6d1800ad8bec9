"""Plays a simulator at random, to learn what its steps are like before any person is read."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np

from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.people import source_visit
from trl_unlearn.core.records import Steps
from trl_unlearn.core.seeding import derive_seed, generator
from trl_unlearn.data.replay import single_steps
from trl_unlearn.rollout.env_runner import EnvRunner, Step

# The chance of taking the last action again, in turn for this many steps. Held actions go further.
STICKINESS, TURN = (0.0, 0.7, 0.9), 200


def as_steps(records: list[Step], gamma: float) -> Steps:
    columns = map(np.array, zip(*records, strict=True))
    return single_steps(dict(zip(Step._fields, columns, strict=True)), gamma)


def random_play(
    env: gym.Env[Any, Any], codecs: Codecs, steps: int, gamma: float, seed: int
) -> Steps:
    rng, mask = generator(seed, "survey"), codecs.observations.mask
    visits = functools.partial(source_visit, derive_seed(seed, "survey"), 0)
    runner, records = EnvRunner(env, codecs, visits, "the survey"), list[Step]()
    for step in range(steps):
        if mask is not None:
            action: Any = int(rng.choice(np.flatnonzero(runner.observe()[mask])))
        elif rng.random() >= STICKINESS[step // TURN % len(STICKINESS)]:
            action = codecs.actions.sample(rng)
        records.append(runner.step(action)[0])
    return as_steps(records, gamma)
