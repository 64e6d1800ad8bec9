"""Reads a TorchRL batch into flat tensors, and refuses one that a loss would get wrong."""

import math
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_unlearn.core.errors import UserError

Key = str | tuple[str, ...]
_FLOAT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class TransitionBatch(NamedTuple):
    """`n` transitions. The last four fields are each `[n]`."""

    observation: Any
    action: Tensor
    next_observation: Any
    reward: Tensor
    terminated: Tensor
    discount: Tensor
    weight: Tensor


def read_transitions(
    data: TensorDictBase,
    weight: Tensor | None,
    gamma: float,
    observation_key: Key,
    terminated_key: Key | None,
) -> TransitionBatch:
    """Flatten the batch axes of `data`, and drop any rows that a collector added as padding."""
    if not isinstance(data, TensorDictBase):
        raise UserError(f"the batch must be a TensorDict, not a {type(data).__name__}")
    reward = _column(data, ("next", "reward"))
    if not data.batch_size.numel():
        raise UserError("the batch is empty")
    discount = torch.full_like(reward, gamma, dtype=torch.result_type(reward, 1.0))
    if "steps_to_next_obs" in data:
        discount = discount ** _column(data, "steps_to_next_obs")
        if "gamma" in data and (_column(data, "gamma") - discount).abs().max() > 1e-5:
            raise UserError(f"the batch's rewards were summed with another gamma than {gamma}")
        if terminated_key is None:
            raise UserError(
                "TorchRL's MultiStep moves the next observation ahead but not 'terminated', so TD "
                "targets would reach past an episode's end: add RenameTransform(['terminated'], "
                "['ended'], create_copy=True) to the environment, and pass terminated_key='ended'"
            )
    weight = torch.ones(data.batch_size) if weight is None else torch.as_tensor(weight)
    rows = TransitionBatch(
        _entry(data, observation_key),
        _entry(data, "action"),
        _entry(data, ("next", observation_key)),
        reward,
        # Never "done", which is also true at a time limit, after which the future still counts.
        _column(data, ("next", terminated_key or "terminated")).bool(),
        discount,
        _one_per_row(weight.detach().to(reward.device), data, "the weight"),
    )
    if data.get(("collector", "mask"), None) is None:
        return rows
    is_real = _column(data, ("collector", "mask")).bool()
    return TransitionBatch(*(each[is_real] for each in rows))


def _get(data: TensorDictBase, key: Any) -> Any:
    if (found := data.get(key, None)) is None:
        raise UserError(f"the batch has no {key!r}")
    return found


def _entry(data: TensorDictBase, key: Any) -> Any:
    found = _get(data, key)
    return found.reshape(data.batch_size.numel(), *found.shape[data.ndim :])


def _column(data: TensorDictBase, key: Any) -> Tensor:
    return _one_per_row(_get(data, key), data, repr(key))


def _one_per_row(values: Tensor, data: TensorDictBase, name: str) -> Tensor:
    shape = tuple(data.batch_size)
    if values.shape not in (shape, (*shape, 1)):
        raise UserError(
            f"{name} has shape {tuple(values.shape)}, but a TensorDict with the batch size "
            f"{shape} needs {shape} or {(*shape, 1)}"
        )
    return values.reshape(math.prod(shape))


def action_indices(action: Tensor, actions: int) -> Tensor:
    """Return `[n]` indices, from `[n]` or `[n, 1]` indices or from `[n, actions]` one-hot rows."""
    if action.shape[1:] == (actions,) and actions > 1:
        is_set = action == 1
        if not (is_set | (action == 0)).all() or (is_set.sum(1) != 1).any():
            raise UserError(f"'action' has {actions} entries in a row, but is not one-hot")
        return is_set.int().argmax(1)
    if action.shape[1:] not in ((), (1,)):
        raise UserError(
            f"each 'action' has shape {tuple(action.shape[1:])}: it must be an index, or one-hot "
            f"over the network's {actions} outputs"
        )
    indices = action.long()
    if ((indices != action) | (indices < 0) | (indices >= actions)).any():
        raise UserError(f"each 'action' must be a whole number from 0 to {actions - 1}")
    return indices.reshape(-1)


def cast_for(network: nn.Module, observation: Any) -> Any:
    """Cast observations to the dtype of the network's weights.

    Integers stay as they are for an embedding or a table, which they index. So do bytes, whose
    scale only the network knows.
    """
    if isinstance(observation, TensorDictBase):
        return observation.apply(lambda part: cast_for(network, part))
    if not isinstance(observation, Tensor):
        return observation
    if not observation.is_floating_point():
        layers = list(network.modules())
        embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)
        needs_floats = any(isinstance(layer, _FLOAT_LAYERS) for layer in layers)
        if embeds or not needs_floats or observation.dtype == torch.uint8:
            return observation
    return observation.to(next(network.parameters(), observation).dtype)


def outputs_of(network: nn.Module, observation: Any) -> Tensor:
    """Run a network on `n` observations, and check that it gives `[n, outputs]`."""
    outputs = network(cast_for(network, observation))
    if not isinstance(outputs, Tensor) or outputs.ndim != 2 or len(outputs) != len(observation):
        found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise UserError(
            f"the network must turn {len(observation)} observations into a tensor of shape "
            f"({len(observation)}, actions), not {found}"
        )
    return outputs
