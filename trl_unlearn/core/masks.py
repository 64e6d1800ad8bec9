"""Action masks, which say which actions are legal in a state.

A mask is stored in its observation's encoded row, so it goes wherever that row goes: into replay,
logs, checkpoints and workers. One that is not part of the observation follows it in the row.
"""

import reprlib
from typing import Any, NamedTuple

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array

# A mask's name in an observation, an info, a log's columns and a stored description.
MASK = "action_mask"
NONE_LEGAL = "the action mask allows no action"
NEEDS_A_MASK = (
    "this agent was trained with action masks, and has learned nothing about illegal actions: "
    "pass action_mask, with a 1 for each legal action"
)


class MaskedObservation(NamedTuple):
    """An observation, and the checked mask that came beside it."""

    observation: Any
    action_mask: Array


def read_mask(given: Any, actions: int) -> Array:
    """Return a mask as booleans. It must have a 0 or a 1 for each action."""
    try:
        values = np.asarray(given).ravel()
    except (RuntimeError, TypeError, ValueError):
        values = np.array([None])
    if values.dtype.kind not in "biuf" or ((mask := values.astype(bool)) != values).any():
        raise UserError(
            f"the action mask should have 1 for a legal action and 0 for any other, but is "
            f"{reprlib.repr(given)}"
        )
    if len(mask) != actions:
        raise UserError(f"the action mask has {len(mask)} entries, and there are {actions} actions")
    return mask


def legal_actions(mask: Any) -> Any:
    """Return masks `[..., actions]`, in an array or a tensor, as booleans.

    One that allows nothing, as at an episode's end, allows everything, so that values stay finite.
    """
    legal = mask != 0
    return legal | ~legal.any(-1)[..., None]
