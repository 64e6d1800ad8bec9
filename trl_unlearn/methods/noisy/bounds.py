"""Finds the bound on rewards that the noise is sized for, without looking at anyone's episodes."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.envs.models import bare
from trl_unlearn.envs.tabular import TabularMdp
from trl_unlearn.noisy_counts.episodes import Episodes


def find_reward_bound(env: gym.Env[Any, Any], random_play: Callable[[], Episodes]) -> float:
    """Return the largest size of reward that `env` declares, or else that `random_play` is paid."""
    bound = _declared_bound(env)
    if not 0 < bound < math.inf:
        bound = float(np.abs(random_play().rewards).max())
    if not bound:
        raise UserError(
            "method noisy needs the size of the largest reward in advance, but env has no "
            "reward_range and paid nothing in random play: set planner.reward_bound"
        )
    return bound


def _declared_bound(env: gym.Env[Any, Any]) -> float:
    """Return the declared bound or 0. One under a wrapper that may change rewards is not read."""
    while isinstance(env := bare(env), gym.wrappers.TimeLimit):
        env = env.env
    if type(env) is TabularMdp:
        return float(np.abs(env.tables.rewards).max())
    return float(max(map(abs, getattr(env, "reward_range", None) or [0])))
