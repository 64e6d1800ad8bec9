"""Finds out whether an environment has an action mask, and refuses one that cannot be trusted."""

from typing import Any

import gymnasium as gym
import numpy as np

from trl_unlearn.core.arrays import Backend
from trl_unlearn.core.codecs import Codecs, DiscreteCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.masks import MASK, read_mask
from trl_unlearn.core.spaces import Description
from trl_unlearn.envs.batched import batched_form
from trl_unlearn.envs.masks import (
    METHOD,
    Env,
    action_wrapper_of,
    ignores_masks,
    restates_mask,
    wrappers_of,
)


def may_have_masks(env: Env) -> bool:
    """Return False if its masks are to be ignored, or it is a built-in task that has none."""
    return not ignores_masks(env) and batched_form(env, Backend()) is None


def mask_in_observation(env: Env, codecs: Codecs) -> Description | None:
    """Describe a mask in the observation, if it is of the actions that the agent chooses among."""
    found, wrapper = codecs.observations.mask_inside(), action_wrapper_of(env)
    if wrapper and _mask_shapes(getattr(wrapper.env, "observation_space", None)):
        return None
    return found if found and found["size"] == codecs.actions.count else None


def describe_mask(env: Env, codecs: Codecs, given: Any) -> Description:
    """Describe the mask that a reset has `given` beside its observation. Without one, return {}.

    It is for an environment with no `mask_in_observation`, so any other mask in there is refused.
    """
    actions = codecs.actions
    assert isinstance(actions, DiscreteCodec)
    if given is None:
        _require_mask_kept(env)
        if (found := codecs.observations.mask_inside()) is None:
            return {}
    else:
        is_by_part = isinstance(given, tuple) and any(map(np.ndim, given))
        found = {"size": sum(map(np.size, given)) if is_by_part else int(np.size(given))}
    if (wrapper := action_wrapper_of(env)) and (given is None or not restates_mask(env)):
        raise UserError(
            f"{type(wrapper).__name__} changes actions, so the action mask may not be of those "
            f"that the agent chooses among: give it, or a wrapper round it, an {METHOD}() that is"
        )
    actions.require_mask_size(found["size"])
    read_mask(given, actions.count)
    return found


def _mask_shapes(space: gym.Space[Any] | None) -> list[tuple[int, ...] | None]:
    """Return the shape of each part, at any depth, that is named as a mask."""
    if isinstance(space, gym.spaces.Tuple):
        return [shape for part in space.spaces for shape in _mask_shapes(part)]
    parts = space.spaces.items() if isinstance(space, gym.spaces.Dict) else ()
    found = ([part.shape] if key == MASK else _mask_shapes(part) for key, part in parts)
    return [shape for shapes in found for shape in shapes]


def _require_mask_kept(env: Env) -> None:
    """Refuse a wrapper that stacks, flattens or drops the mask in the observation under it."""
    for wrapper in wrappers_of(env):
        inner = _mask_shapes(getattr(wrapper.env, "observation_space", None))
        if inner and (outer := _mask_shapes(wrapper.observation_space)) != inner:
            raise UserError(
                f"{type(wrapper).__name__} {'changes' if outer else 'hides'} the action mask in "
                f'the observation: give it in info["{MASK}"] too'
            )
