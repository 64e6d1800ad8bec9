"""Simulated people, who vote between segments of random play by the rewards that those got."""

import copy
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from trl_unlearn.configs.reward import RewardGenerateSection
from trl_unlearn.core.codecs import ActionCodec
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.preferences import Preferences
from trl_unlearn.core.rewards import one_reward
from trl_unlearn.core.seeding import generator
from trl_unlearn.data.generated import vote
from trl_unlearn.envs.learned_reward import step_features, step_width
from trl_unlearn.envs.making import env_maker
from trl_unlearn.methods.rl.environments import EnvFactory

KEY = "data.generate.env"


def segment_preferences(how: RewardGenerateSection, split: str, pairs: int) -> Preferences:
    """Generate the votes. A segment sums its steps' features, so a linear score is its return."""
    rng = generator(how.seed, "segments", split)
    with ExitStack() as cleanup:
        env_factory = EnvFactory(env_maker(how.env, how.env_kwargs, KEY), KEY, cleanup)
        env, actions = env_factory.make(), env_factory.codecs.actions
        width = step_width(env, how.env_features)
        require_memory(16 * pairs * width, torch.device("cpu"), "data.generate")
        items, returns = np.zeros((2 * pairs, width), np.float32), np.zeros(2 * pairs)
        with env_factory.first_use("in random play"):
            seen, _ = env.reset(seed=int(rng.integers(2**32)))
            for segment in rng.permutation(2 * pairs):
                for drawn in _random_actions(actions, how.segment, rng):
                    before, action = copy.deepcopy(seen), actions.decode(drawn)
                    seen, reward, terminated, truncated, _ = env.step(action)
                    items[segment] += step_features(env, how.env_features, before, action, seen)
                    returns[segment] += one_reward(reward)
                    if terminated or truncated:
                        seen, _ = env.reset()
                        break
    return vote(rng, items, returns, np.arange(pairs), np.arange(pairs, 2 * pairs), how.users)


def _random_actions(actions: ActionCodec, steps: int, rng: np.random.Generator) -> list[Any]:
    if actions.is_discrete:
        return list(rng.integers(actions.count, size=steps).tolist())
    return [actions.sample(rng) for _ in range(steps)]
