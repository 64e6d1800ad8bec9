"""Reads the reward of an environment's step."""

import reprlib
from typing import Any

import numpy as np

from trl_unlearn.core.errors import UserError

TO_COMBINE = "combine several goals in a gymnasium.RewardWrapper, and list that in env.wrappers"


def one_reward(paid: Any) -> float:
    """Return an environment's reward as a float, or refuse it if it is not a single number."""
    try:
        return float(np.asarray(paid, dtype=float).item())
    except (TypeError, ValueError):
        raise UserError(
            f"the reward should be one number, not {reprlib.repr(paid)}: {TO_COMBINE}"
        ) from None
